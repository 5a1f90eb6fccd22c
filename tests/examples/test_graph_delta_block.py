import re

import graph_delta_block
import torch
from torch.testing import assert_close


def test_the_block_learns_to_recall_and_is_timed(device, capsys):
    small = ["--graphs", "12", "--nodes", "20", "--steps", "80", "--repeats", "1"]
    graph_delta_block.main([*small, "--device", str(device), "--backends", device.type])
    printed = capsys.readouterr().out
    before, after = map(int, re.findall(r"(\d+)%", printed))
    assert before < 30 and after > 85
    assert re.search(rf"\n{device.type} +{device.type}/\w+ +\d+\.\d\d\n$", printed)


def test_each_graph_has_a_memory_of_its_own_under_autocast(device):
    block, x = graph_delta_block.DeltaBlock(32, 2).to(device), torch.randn(9, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        together, alone = block(x, torch.tensor([0, 5, 9])), block(x[5:], torch.tensor([0, 4]))
    assert_close(together[5:], alone, rtol=0, atol=0.01)
