"""Tuning files, and the tune command."""

import json
import random
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import offsets, random_operands
from draws import GATING_TILE

import grouped_fp8 as g8
from grouped_fp8 import _core
from grouped_fp8.__main__ import main
from grouped_fp8._planning import tuning
from grouped_fp8._tools import candidates, tune

H100 = "NVIDIA H100 80GB HBM3"
FORMAT_1 = Path(__file__).with_name("tuning_format_1.json")
ENTRY = {"gpu": H100, "recipe": "rowwise", "fast_accum": False, "layout": "stacked", "m": 4000, "n": 512, "k": 768}
ENTRY |= {"g": 8, "config": "sm90_32x16", "tokens": 8}


@pytest.fixture(autouse=True)
def empty_table():
    yield
    g8.load_tuning(None)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def write(path, *entries):
    path.write_text(json.dumps({"format": 1, "entries": entries}))
    return path


def source(m=4000, n=512, k=768, g=8, recipe="rowwise", gpu="H100", **options):
    return g8.plan(m, n, k, g, recipe, gpu=gpu, **options).source


def test_an_entry_covers_its_bucket_and_nothing_else(tmp_path, no_gpu):
    assert g8.load_tuning(str(write(tmp_path / "t.json", ENTRY))) == 1
    plan = g8.plan(4000, 512, 768, 8, gpu="H100")
    assert (plan.name, plan.tokens, plan.source) == ("sm90_32x16", 8, "tuned")
    same = [{"m": 3073}, {"m": 4096}, {"recipe": "tensorwise"}, {"recipe": g8.Recipe("mxfp8", fold=True)}]
    other = [{"m": 3072}, {"m": 4097}, {"n": 513}, {"k": 512}, {"g": 9}, {"recipe": "mxfp8"}, {"gpu": "H200"}]
    other += [{"layout": "masked"}, {"layout": "wgrad"}, {"recipe": g8.Recipe("rowwise", fast_accum=True)}]
    assert {source(**change) for change in same} == {"tuned"}
    assert {source(**change) for change in other} == {"heuristic"}
    for override in (g8.override("sm90_64x64"), g8.override(sm_limit=100)):
        with override:
            assert source() == "heuristic"
    assert g8.load_tuning(None) == 0 and source() == "heuristic"


def test_format_1_still_loads(no_gpu):
    entries = json.loads(FORMAT_1.read_text())["entries"]
    assert g8.load_tuning(FORMAT_1) == len(entries)
    for entry in entries:
        recipe = g8.Recipe(entry["recipe"], fast_accum=entry["fast_accum"])
        plan = g8.plan(*(entry[size] for size in "mnkg"), recipe, gpu="H100", layout=entry["layout"])
        assert (plan.name, plan.tokens, plan.source) == (entry["config"], entry["tokens"], "tuned")


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ("not valid JSON", '{"format": 1, "entries": [{'),
        ("not valid JSON", "[" * 100_000),
        ("must hold a JSON object", "[]"),
        ("not a tuning file", '{"format": true, "entries": []}'),
        ("not a tuning file", '{"format": 1}'),
        ("format 2, .* upgrade", '{"format": 2, "tables": {}}'),
        ("larger than the limit of 16 MiB", " " * (17 << 20)),
        ("entry 2 must be an object", [ENTRY, 3]),
        ("entry 1 has no 'n'", [{key: value for key, value in ENTRY.items() if key != "n"}]),
        ("entry 1: m must be a whole number", [ENTRY | {"m": 2**70}]),
        ("entry 1: k must be a whole number", [ENTRY | {"k": "768"}]),
        ("entry 1: gpu must be printable", [ENTRY | {"gpu": "\ud800"}]),
        ("entry 1: the number of groups", [ENTRY | {"g": 0}]),
        ("entry 1: layout must be", [ENTRY | {"layout": "ragged"}]),
        ("entry 1: fast_accum needs", [ENTRY | {"recipe": "mxfp8", "fast_accum": True}]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_changes_nothing(tmp_path, no_gpu, message, content):
    g8.load_tuning(write(tmp_path / "good.json", ENTRY))
    bad = tmp_path / "bad.json"
    bad.write_text(content) if isinstance(content, str) else write(bad, *content)
    before = bad.read_bytes()
    for use in (g8.load_tuning, lambda path: tuning.save_entries(path, [ENTRY])):
        with pytest.raises(ValueError, match=f"bad.json.*{message}"):
            use(bad)
    assert source() == "tuned" and bad.read_bytes() == before


def test_damaged_files_load_or_are_refused(tmp_path, no_gpu):
    rng, original, path = random.Random(0), FORMAT_1.read_bytes(), tmp_path / "t.json"
    pieces = [
        b"",
        b"-",
        b"0",
        b"99999999999",
        b"1e9",
        b"null",
        b'"',
        b"\\ud800",
        b"\\u0000",
        b"\xff",
        b"[",
        b"}",
        b"NaN",
    ]
    outcomes = set()
    for _ in range(2000):
        at = rng.randrange(len(original))
        path.write_bytes(original[:at] + rng.choice(pieces) + original[at + rng.randrange(4) :])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                outcomes.add(type(g8.load_tuning(path)))
            except ValueError as error:
                assert "t.json" in str(error)
                outcomes.add(ValueError)
    assert outcomes == {int, ValueError}


def test_foreign_entries_are_skipped_with_one_warning(tmp_path, no_gpu):
    foreign = [{"gpu": "Other"}, {"config": "sm90_1x1"}, {"tokens": 24}, {"tokens": 0}, {"layout": "wgrad"}]
    with pytest.warns(UserWarning, match=r"skipped 5 of 6.*another GPU \(Other\).*sm90_1x1") as caught:
        assert g8.load_tuning(write(tmp_path / "t.json", ENTRY, *(ENTRY | change for change in foreign))) == 1
    assert len(caught) == 1 and g8.plan(4000, 512, 768, 8, gpu="H100").tokens == 8


def test_saving_merges_and_keeps_what_it_does_not_know(tmp_path):
    foreign = ENTRY | {"gpu": "Other", "config": "future", "note": "mine"}
    write(tmp_path / "real.json", ENTRY, foreign).chmod(0o640)
    (tmp_path / "link.json").symlink_to("real.json")
    fresh = [ENTRY | {"m": 4096, "tokens": 16}, *(ENTRY | {"n": n} for n in range(1, 17))]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda entry: tuning.save_entries(tmp_path / "link.json", [entry]), fresh))
    saved = tuning.read_entries(tmp_path / "real.json")
    assert len(saved) == 18 and all(entry in saved for entry in (foreign, *fresh))
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2


def test_the_environment_variable(tmp_path, monkeypatch):
    script = "import grouped_fp8 as g8; print(g8.plan(4000, 512, 768, 8, gpu='H100').source)"
    results = []
    for path in (write(tmp_path / "t.json", ENTRY), tmp_path / "absent.json"):
        monkeypatch.setenv("GROUPED_FP8_TUNING", str(path))
        results.append(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100))
    assert results[0].stdout == "tuned\n" and "GROUPED_FP8_TUNING: [Errno 2]" in results[1].stderr


def test_an_interrupted_run_keeps_what_it_finished(tmp_path, no_gpu, monkeypatch, capsys):
    class ScriptedTrial:
        def __init__(self, shape, layout, routing):
            if shape.M == 300:
                raise KeyboardInterrupt

        def times(self, recipe, rounds):
            return {choice: 1.0 if choice[0] == "sm90_64x16" else 2.0 for choice in choices}

    gpu, path = _core.named_gpu("H100"), tmp_path / "t.json"
    choices = _core.candidates(tuning.problem_of(ENTRY), gpu)
    monkeypatch.setattr(tune, "target_gpu", lambda _: gpu)
    monkeypatch.setattr(tune, "Trial", ScriptedTrial)
    shutil.copy(FORMAT_1, path)
    with pytest.raises(SystemExit, match="130"):
        main(f"tune --m 100 200 300 --n 512 --k 768 --g 8 --output {path}".split())
    assert "[2/3] stacked, m=200 n=512 k=768 g=8: sm90_64x16" in capsys.readouterr().out
    assert g8.load_tuning(path) == 2 + len(tuning.read_entries(FORMAT_1))
    assert [source(m) for m in (100, 200, 300)] == ["tuned", "tuned", "heuristic"]


def test_tuning_a_model_covers_the_gemms_of_its_layer(tmp_path, no_gpu, monkeypatch, capsys):
    class ScriptedTrial:
        def __init__(self, shape, layout, routing):
            self.problem = _core.Problem("test", layout, shape.M, shape.N, shape.K, shape.G, "rowwise", False)

        def times(self, recipe, rounds):
            return dict.fromkeys(_core.candidates(self.problem, gpu), 1.0)

    gpu, path = _core.named_gpu("H100"), tmp_path / "t.json"
    monkeypatch.setattr(tune, "target_gpu", lambda _: gpu)
    monkeypatch.setattr(tune, "Trial", ScriptedTrial)
    config = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 512, "moe_intermediate_size": 96}
    (tmp_path / "config.json").write_text(json.dumps(config))
    main(f"tune --shapes {tmp_path} --tokens 4 --output {path}".split())
    assert "[2/2] stacked, experts-down m=8" in capsys.readouterr().out and g8.load_tuning(path) == 2
    assert source(8, 192, 512, 8) == source(8, 512, 96, 8) == "tuned"


@pytest.mark.parametrize(("m", "config"), [(40_000, "sm90_128x256"), (16, GATING_TILE)])
def test_a_gates_entry_overrules_the_planner(tmp_path, no_gpu, m, config):
    plain, gpu = ENTRY | {"m": m, "n": 2048, "k": 4096}, _core.named_gpu("H100")
    assert _core.gates(tuning.problem_of(plain), gpu) == (config != GATING_TILE)
    tuning.save_entries(tmp_path / "t.json", [plain, plain | {"gate": True, "config": config, "tokens": 256}])
    assert g8.load_tuning(tmp_path / "t.json") == 2
    assert _core.gates(tuning.problem_of(plain), gpu) == (config == GATING_TILE)
    assert g8.plan(m, 2048, 4096, 8, gpu="H100").name == ENTRY["config"]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("layout", ["stacked", "masked"])
def test_tuning_a_layer_on_the_gpu(tmp_path, layout):
    config = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 4096, "moe_intermediate_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))
    main(f"tune --shapes {tmp_path} --tokens 512 --layout {layout} -o {tmp_path / 't.json'}".split())
    entries = {(each["n"], each["recipe"], "gate" in each) for each in tuning.read_entries(tmp_path / "t.json")}
    assert {(2048, "rowwise", True), (4096, "blockwise", False)} < entries and g8.load_tuning(tmp_path / "t.json") == 4


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("needs a GPU", "--m 8 --n 8 --k 8"),
        ("give either --shapes", "--m 8 --n 8"),
        ("m to be a multiple of g", "--m 9 --n 8 --k 8 --g 2 --layout masked"),
        ("neither a file nor a preset", "--csv absent.csv"),
    ],
)
def test_the_command_explains_itself(tmp_path, no_gpu, message, words):
    with pytest.raises(SystemExit, match=message):
        main(["tune", "--output", str(tmp_path / "t.json"), *words.split()])
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["stacked", "masked", "batched"])
@pytest.mark.hopper
def test_tuning_on_the_gpu(tmp_path, recipe, layout):
    path = tmp_path / "t.json"
    main(f"tune --m 600 --n 1000 --k 2056 --g 4 --recipe {recipe} --layout {layout} --training -o {path}".split())
    assert g8.load_tuning(path) == 3
    assert source(600, 1000, 2056, 4, recipe, None, layout=layout) == "tuned"
    assert source(600, 2056, 1000, 4, recipe, None, layout=layout) == "tuned"
    assert source(600, 1000, 2056, 4, recipe, None, layout="wgrad") == "tuned"


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_wrong_candidate_stops_the_tuner(tmp_path, monkeypatch):
    def spoiled(*args, **kwargs):
        result = g8.grouped_linear(*args, **kwargs)
        result[17, 3] += 0.5
        return result

    monkeypatch.setattr(candidates, "grouped_linear", spoiled)
    with pytest.raises(RuntimeError, match="wrong result"):
        main(f"tune --m 600 --n 2048 --k 2048 --g 4 -o {tmp_path / 't.json'}".split())


@pytest.mark.gpu
@pytest.mark.hopper
def test_operators_obey_the_table(tmp_path):
    """Exact MXFP8 needs scratch memory on a wide tile only."""
    x, w = random_operands([500] * 8, "mxfp8", "cuda", 512, 768)
    offs, peaks = offsets([500] * 8, "cuda"), []
    for config, tokens in (("sm90_32x16", 16), ("sm90_128x256", 256)):
        entry = {"gpu": torch.cuda.get_device_name(), "recipe": "mxfp8", "config": config, "tokens": tokens}
        g8.load_tuning(write(tmp_path / "t.json", ENTRY | entry))
        torch.cuda.reset_peak_memory_stats()
        torch.ops.grouped_fp8.grouped_gemm(x.data, w.data, x.scale, w.scale, offs, "mxfp8")
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] >= 2 * x.data.numel()
