"""The notebooks, and a trainer in a real Jupyter kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from helpers import read_jsonl, settings
from processes import environment

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
SMALL = 'MODEL, STEPS, HELD_OUT = "tiny:smolvlm", 2, 5'


def executed(notebook):
    # Over local files, so that the kernel listens on no port.
    client = NotebookClient(notebook, timeout=600, kernel_name="python3")
    client.km = client.create_kernel_manager()
    client.km.transport, client.owns_km = "ipc", True
    return client.execute(env=environment())


def shown(cell, kind):
    return "".join(output.get("data", {}).get(kind, "") for output in cell.get("outputs", []))


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_each_runs_with_every_cell_run_twice(file):
    notebook, cells = nbformat.read(file, as_version=4), []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            assert not cell.outputs, "store notebooks without their outputs"
            source = cell.source + f"\n{SMALL}" * ("parameters" in cell.metadata.get("tags", []))
            cells += [new_code_cell(source), new_code_cell(source)]
    pages = [shown(cell, "text/html") for cell in executed(new_notebook(cells=cells)).cells]
    assert any("data:image/webp" in page for page in pages) and not any("Not drawn" in page for page in pages)
    # A view that raises shows as an error, although its cell counts as run.
    assert [output for cell in cells for output in cell.outputs if output.output_type == "error"] == []


def test_an_interrupted_cell_leaves_the_trainer_usable():
    config = settings() | {"train": {"steps": 4, "prompts_per_step": 2, "learning_rate": 1e-3}}
    start = f"""
import os, signal, helpers, mmrl

verify = helpers.Colour.verify

def interrupted_once(*arguments):
    if trainer.steps_done == 2:
        helpers.Colour.verify = verify
        os.kill(os.getpid(), signal.SIGINT)  # as Jupyter's stop button does
    return verify(*arguments)

helpers.Colour.verify = interrupted_once
trainer = mmrl.Trainer({config})
"""
    stopped = new_code_cell("trainer.train()", metadata={"tags": ["raises-exception"]})
    unbroken = f"_ = mmrl.train({config | {'output': 'unbroken'}})"
    later = [new_code_cell(each) for each in ("trainer.steps_done", "trainer.train()", "trainer.train()", unbroken)]
    executed(new_notebook(cells=[new_code_cell(start), stopped, *later]))
    assert stopped.outputs[-1].ename == "Interrupted" and "step 2/4" in shown(stopped, "text/plain")
    assert shown(later[0], "text/plain") == "2"
    assert "<progress" in shown(later[1], "text/html") and "<iframe" in shown(later[2], "text/html")
    assert read_jsonl("run/rollouts.jsonl") == read_jsonl("unbroken/rollouts.jsonl")
