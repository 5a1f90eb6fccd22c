"""`graphed`, which pads each batch to a fixed size and replays the model as CUDA graphs."""
