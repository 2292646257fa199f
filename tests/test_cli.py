import json
import runpy
from pathlib import Path

import pytest
import torch

import interfuse as fuse
from interfuse.bench import check, op_cases, ops
from interfuse.cli import main


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__.partition('+')[0]}" in printed and "reference  " in printed and " used" in printed


def test_check_passes(capsys):
    status, lines = main(["check"]), capsys.readouterr().out.splitlines()
    assert [line for line in lines if "FAIL" in line] == []
    assert status == 0 and lines[-1].endswith(" passed, 0 failed")


def test_check_catches_a_wrong_kernel(capsys, monkeypatch):
    right, calls = fuse.gated_residual, iter(range(10**6))
    monkeypatch.setattr(fuse, "gated_residual", lambda *args, **kwargs: right(*args, **kwargs) + next(calls) % 2)
    assert main(["check", "--device", "cpu"]) == 1
    assert "FAIL  gated_residual, bfloat16" in capsys.readouterr().out


@pytest.mark.parametrize(("factor", "agrees"), [(1.0, True), (1.01, False)])
def test_check_allows_a_product_that_is_quantized_before_it_is_rounded(factor, agrees):
    x, weight = torch.randn(2, 512, 72, dtype=torch.bfloat16)
    with fuse.use_backend("reference"):
        twice = fuse.linear(x, weight, quantize="fp8_coarse").dequantize().float()
        once = fuse.quantize(x.float() @ weight.float().T * factor, "fp8_coarse").dequantize()
    assert check._agrees("matmul into fp8_coarse", torch.bfloat16, once, twice) == agrees


def test_bench_writes_a_table_json_and_a_chart(capsys, tmp_path):
    options = ["-k", "gated_residual|flux$", "--shrink", "64", "--skip", "torch.compile", "--output", str(tmp_path)]
    assert main(["bench", "--accuracy", *options]) == 0
    printed = capsys.readouterr().out
    assert all(title in printed for title in ("GB/s", "of ceiling", "our speed-up", "mean error", "error vs stock"))
    op, tiny, model = json.loads((tmp_path / "results.json").read_text())["results"]
    assert op["contenders"]["interfuse"]["mean_error"] < op["contenders"]["eager"]["mean_error"]
    assert op["bytes_moved"] == 3 * 2 * 192 * 3072 and tiny["contenders"]["interfuse"]["seconds"] > 0
    assert 0 < model["contenders"]["interfuse"]["relative_error"] < 0.02
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_sweep_runs_each_kind_of_op(tmp_path):
    options = ["--count", "9", "--seed", "1", "-k", "graph|eager", "--shrink", "64", "--output", str(tmp_path)]
    assert main(["bench", "sweep", *options]) == 0
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert len({result["name"].split()[0] for result in results}) >= 5
    assert all(found["seconds"] > 0 for result in results for found in result["contenders"].values())


@pytest.mark.parametrize(
    "case", [*op_cases.standard_cases(512), *op_cases.random_cases(14, 0, 256)], ids=lambda case: case.name
)
def test_each_benchmark_computes_its_formula(case, device):
    ours, eager = (ops._draw(case, device, seed=0) for _ in range(2))
    assert (
        ops._errors(case, case.ours(ours), ours)[1] <= 1.001 * ops._errors(case, lambda: case.formula(eager), eager)[1]
    )


@pytest.mark.parametrize("case", [c for c in op_cases.standard_cases(512) if c.recast], ids=lambda case: case.name)
def test_both_forms_of_a_formula_agree(case):
    inputs = ops._draw(case, torch.device("cpu"), seed=0)
    formula, recast = case.recast(inputs)
    torch.testing.assert_close(formula(recast), case.formula(inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["bench", "-k", "nothing"], "no benchmark matches"), (["bench", "--output", __file__], "File exists")],
)
def test_bench_refuses_before_it_runs(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments)


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["accelerate.py", "--shrink", "64"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "speed_up.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Fused 14 modules" in printed and "Error against stock" in printed and "Speed-up" in printed
