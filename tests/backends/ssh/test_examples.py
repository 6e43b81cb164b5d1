import re

import transformers

from examples import laptop_and_cloud, remote_prompt
from tests import zoo


def losses(capsys):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", capsys.readouterr().out)}


def test_the_laptop_job_learns_and_resumes(host, tmp_path, capsys):
    job = [host.cpu, "--width=16", "--depth=1", f"--checkpoint={tmp_path}/run.pt"]
    laptop_and_cloud.main([*job, "--steps=12"])
    first = losses(capsys)
    laptop_and_cloud.main([*job, "--steps=13"])
    resumed = losses(capsys)
    assert list(resumed) == [12]
    assert resumed[12] < first[0] - 0.05


def test_the_prompt_job_trains_on_weights_that_only_the_host_has(host, capsys):
    config = transformers.BertConfig(**zoo.BERT | {"num_hidden_layers": 1})
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(host.folder / "bert")
    remote_prompt.main([host.cpu, f"--config={host.folder}/bert", "--weights=./bert", "--steps=2"])
    found = losses(capsys)
    assert list(found) == [0, 1]
    assert all(0 < loss < 5 for loss in found.values())
