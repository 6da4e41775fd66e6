"""What `python -m benchmarks.convergence` saves and reports. Nothing is downloaded."""

from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import convergence, fine_tuning


def test_a_distance_is_from_the_exact_run_with_the_same_seed():
    losses = {
        "int4": {"0": [(0, 5.0), (9, 3.1)], "1": [(0, 5.0), (9, 3.7)], "2": [(0, 5.0), (9, 1.0)]},
        "exact": {"0": [(0, 5.0), (9, 3.0)], "1": [(0, 5.0), (9, 4.0)]},
    }
    exact, int4, stock = convergence.rows_of(losses, {"stock": {"ms": 400.0}, "int4": {"ms": 80.0}})
    assert [int4[f"{seed} - exact"] for seed in range(3)] == ["+0.1000", "-0.3000", None]
    assert (exact["distance"], int4["distance"], stock["distance"]) == ("0.0000", "0.2000", None)
    assert int4["x stock"] == 5


def test_saved_results_serve_only_the_same_settings(tmp_path):
    saved = convergence.Saved(path := tmp_path / "new" / "losses.json", {"steps": 3})
    saved.results["exact"] = 1.5
    with mock.patch.object(dist, "get_rank", lambda: 0):
        saved.write()
    assert convergence.Saved(path, {"steps": 3}).results == {"exact": 1.5}
    assert convergence.Saved(path, {"steps": 4}).results == {}


def test_no_paragraph_is_both_trained_on_and_held_out(tmp_path):
    def tokenize(model, words):
        return torch.tensor([int(word) for word in words.split()])

    paragraphs = [str(3 * number) for number in range(2000)]
    (path := tmp_path / "text").write_text("\n\n".join(paragraphs * 2))
    with mock.patch.object(fine_tuning, "tokenize", tokenize):
        task = fine_tuning.make_task("none", path, 1, "cpu")
    assert len(task.held_out) == 3 and not torch.isin(task.held_out, task.training).any()
    assert task.vocabulary[task.held_out[0, :3]].tolist() == [0, 3, 6]
