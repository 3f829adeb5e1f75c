SCRIPT = """
import torch.distributed as dist
from anchordlm.utils import distributed

distributed.start("cpu")
dist.get_backend = lambda group=None: "nccl"  # as on GPUs
calls = []
for name in ("all_gather_object", "broadcast_object_list"):
    def spy(values, sent, group, real=getattr(dist, name), name=name):
        calls.append((name, len(str(sent)), group))
        real(values, sent, group)
    setattr(dist, name, spy)

assert distributed.share_out(lambda items: [2 * item for item in items], range(5)) == [0, 2, 4, 6, 8]
calls.clear()
assert distributed.on_main(lambda: "menu" * 1000, share=True) == "menu" * 1000
assert all(size < 100 for name, size, _ in calls if name == "all_gather_object")
(group,) = {group for *_, group in calls}
assert group is not dist.group.WORLD and dist.distributed_c10d.get_backend(group) == "gloo"
print("passed")
"""


def test_objects_travel_on_the_host_and_the_main_processs_are_sent_once(python, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    result = python(tmp_path / "job.py", processes=2).wait()
    assert result.stdout.count("passed") == 2, result.stderr
