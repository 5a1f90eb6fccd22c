def test_import_and_a_host_call_load_nothing_heavy(run_python):
    finished = run_python("""
        import sys, torch
        before = set(sys.modules)
        import opsdispatch
        x = torch.ones(1, 1, requires_grad=True)
        opsdispatch.typed_matmul(x, [0], x[None]).sum().backward()
        heavy = ("torch_geometric", "torch._dynamo", "cuda", "triton", "vulkan")
        print([name for name in set(sys.modules) - before if name.startswith(heavy)])
        print(torch.cuda.is_initialized())
    """)
    assert finished.stdout.splitlines() == ["[]", "False"]
