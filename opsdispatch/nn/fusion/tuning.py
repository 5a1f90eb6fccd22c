"""The constants that were fitted to an H100 and to x86 hosts. They change speed, never results."""

# Gathering one number costs as much as so many multiply-adds.
GATHER_COST = {"cpu": 10, "gpu": 30}
# Multiplying first must save so many of them, and a third of the term's cost. With less, batches
# that are nearly alike would each need a program of their own.
LEAST_SAVING = {"cpu": 2e7, "gpu": 5e8}
# Where the counts are not known, a layer multiplies first if it narrows by this factor.
NARROWING = 4

# Below so many bytes of scratch, saving memory is not worth another call.
LEAST_TURN_BYTES = {"cpu": 8 << 20, "gpu": 64 << 20}

# The per-type copies of a `Linear` are joined on a GPU where the host's time for them dominates,
# and on the CPU where they are large and narrow.
JOINED_GPU_TYPES = 6
JOINED_GPU_MOST_WORK = 2e8  # multiply-adds for each type
JOINED_CPU_LEAST_WORK = 5e7
JOINED_CPU_MOST_WIDTH = 256

# Below so many gathered numbers, a conv by itself is quicker in PyG's code. The second figure is
# for a conv that has steps of its own for each edge type.
LEAST_GATHERED = {"cpu": (4e5, 6e5), "gpu": (1e8, 1.5e8)}
# So many edge types of the other convs pay for a plan together, however few their edges.
LEAST_TYPES = {"cpu": 3, "gpu": 2}
