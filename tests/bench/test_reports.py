"""The outputs of elukit-bench: tables, pages, CSV, plots and comparisons."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from benching import (
    SPEED_COMMAND,
    STORED_RESULT_PATH,
    create_result,
    create_row,
    read_rows,
    run_command,
    write_result,
)

import elukit
from elukit.bench.harness import results
from elukit.bench.report.compare import create_comparison_tables
from elukit.bench.report.csv_output import encode_csv
from elukit.bench.report.rows import compute_speedup
from elukit.bench.studies import create_result_tables

pytestmark = pytest.mark.usefixtures("bench_directory")
RESULTS_DIRECTORY = Path(__file__).parents[2] / "docs" / "results"


def read_csv(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def create_timed_row(**times):
    return create_row(wall={"copy": [1, 0], **times})


def test_summary_uses_the_fastest_baseline_of_each_large_case():
    def create_case_row(case, numel, eager, compiled):
        wall = {"elukit": [1, 0], "eager": [eager, 0], "compile": [compiled, 0], "copy": [0.5, 0]}
        return create_row(case=case, elements=numel, tensors=2, wall=wall)

    rows = [
        create_case_row("a", 10**6, 8, 2),
        create_case_row("b", 10**7, 0.5, 8),
        create_case_row("c", 100, 0.01, 0.01),
    ]
    indexed = {t.part: t for t in create_result_tables(create_result(rows=rows))}
    expected = ["2.00× (0.50×)", "4.00× (2.00×)", "1.00× (0.50×)", "50%"]
    assert indexed["summary"].rows == [["torch fp32 fwd", *expected]]


def test_a_stored_version_1_file_fills_a_page():
    block = "<!-- elukit-bench: {} -->\nstale\n<!-- /elukit-bench -->\n"
    names = ("bench_v1", "bench_v1: details", "other")
    page = Path("page.md")
    page.write_text("Before\n" + "".join(map(block.format, names)) + "After\n")
    assert "GAT 2245×1024, residual" in run_command(
        "report --plots img --page page.md", STORED_RESULT_PATH
    )
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith(block.format("other") + "After\n")
    assert text.count("stale") == 1 and "(img/bench_v1.png)" in text and "GB/s" in text
    assert Path("img/bench_v1.png").read_bytes().startswith(b"\x89PNG")
    run_command("report --plots img --page page.md", STORED_RESULT_PATH)
    assert page.read_text() == text


@pytest.mark.parametrize(
    "text",
    [
        "No blocks\n",
        "<!-- elukit-bench: a -->\nProse\n<!-- elukit-bench: b -->\n<!-- /elukit-bench -->\n",
        "<!-- elukit-bench: bench_v1: everything -->\n<!-- /elukit-bench -->\n",
    ],
)
def test_a_page_with_invalid_markers_is_not_modified(text):
    Path("page.md").write_text(text)
    assert "page.md" in run_command("report --page page.md", STORED_RESULT_PATH, status=2)
    assert Path("page.md").read_text() == text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"tool": "x"}, "not an elukit-bench"),
        ({"rows": 3}, "malformed"),
    ],
)
def test_invalid_results_are_rejected(fields, message):
    assert message in run_command("report", write_result(**fields), status=2)


def test_markup_in_a_result_is_escaped():
    text = r"[/b] a|b <i> $\nothing$"
    rows = [row | {"workload": text} for row in create_result()["rows"]]
    assert text in run_command("report --plots . --page page.md", write_result(cpu=text, rows=rows))
    assert r"| \[/b\] a\|b \<i\> \$\\nothing\$ " in Path("page.md").read_text()


def test_a_json_error_reports_its_position():
    Path("cut.json").write_text(STORED_RESULT_PATH.read_text().replace('"speed",', '"speed"'))
    assert "line 5, column 2" in run_command("report cut.json", status=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_reencoded_result_loads(encoding):
    Path("saved.json").write_text(STORED_RESULT_PATH.read_text(), encoding, newline="\r\n")
    assert run_command("report saved.json") == run_command("report", STORED_RESULT_PATH)


def test_an_ascii_console_gets_replacement_characters():
    command = [sys.executable, "-m", "elukit.bench", "report", write_result(label="試験")]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "200"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "GAT 2245x1024" in process.stdout and "??" in process.stdout


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
def test_a_page_keeps_its_line_endings_and_byte_order_mark(bom):
    page = "<!-- elukit-bench: bench_v1 -->\n<!-- /elukit-bench -->\nAfter\n"
    Path("unix.md").write_bytes(page.encode())
    Path("windows.md").write_bytes(bom + page.replace("\n", "\r\n").encode())
    run_command("report --page unix.md --page windows.md", STORED_RESULT_PATH)
    expected = bom + Path("unix.md").read_bytes().replace(b"\n", b"\r\n")
    assert Path("windows.md").read_bytes() == expected and b"GAT" in expected


def test_a_run_writes_each_format_and_escapes_its_label():
    label = r"=1+1 <b> & $\nothing$"
    outputs = "-o out.csv -o out.png -o out.svg -o out.pdf"
    run_command(f"{SPEED_COMMAND} --framework torch --pass forward {outputs} --label", label)
    indexed = {(line["contestant"], line["figure"]): line for line in read_csv("out.csv")}
    line = indexed["eager", "wall seconds"]
    assert (line["label"], line["case"]) == (f"'{label}", "4×8")
    assert [float(line["value"]), float(line["spread"])] == read_rows()[0]["wall"]["eager"]
    assert indexed["eager", "peak bytes"]["value"] == "256"
    assert label in "".join(ElementTree.parse("out.svg").getroot().itertext())
    assert Path("out.pdf").read_bytes().startswith(b"%PDF")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    assert "not read back" in run_command("report out.csv", status=2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SPEED_COMMAND} -o out.xlsx", "end the name in"),
        (f"{SPEED_COMMAND} -o out.jpg", "end the name in"),
        ("startup -o out.png", "has no plot"),
        (
            f"report {STORED_RESULT_PATH} {RESULTS_DIRECTORY / 'host.json'} -o both.svg",
            "only one result",
        ),
    ],
)
def test_an_unsupported_output_format_is_rejected(command, message):
    assert message in run_command(command, status=2)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("path", sorted(RESULTS_DIRECTORY.glob("*.json")), ids=lambda p: p.stem)
def test_each_published_result_renders_and_equals_itself(path):
    result = results.load_result(path)
    tables = create_result_tables(result)
    assert tables and not re.search(
        "stock|slope|peer", repr([t for t in tables if t.part != "notes"])
    )
    assert encode_csv([result]).count(b"\n") > len(result["rows"])
    tables = [table for table in create_comparison_tables(result, result) if table.part == "cases"]
    assert {record["beyond noise"] for table in tables for record in table.records} == {""}


def test_report_replaces_a_file_only_with_force():
    run_command("report -o out.csv", STORED_RESULT_PATH)
    assert len(read_csv("out.csv")) >= len(create_result()["rows"])
    assert "--force" in run_command("report -o out.csv", STORED_RESULT_PATH, status=2)


def test_a_result_records_its_metadata_and_the_cpu_load(monkeypatch):
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: 80)
    run_command(f"{SPEED_COMMAND} --framework jax --pass forward --label before")
    result = results.load_result(Path("out.json"))
    assert "commit" in result and result["versions"]["elukit"] == elukit.__version__
    assert "before. The CPU was already 80% busy" in " ".join(
        run_command("report out.json").split()
    )
    assert run_command("--version") == f"elukit {elukit.__version__}\n"


def test_the_spreads_of_a_ratio_add_in_quadrature():
    assert compute_speedup(create_timed_row(elukit=[1, 0.3], eager=[2, 0.4]), "wall") == (2, 0.5)


@pytest.mark.parametrize(
    ("elukit_timing", "eager_timing", "verdict"),
    [
        ([0.95, 0], [2, 0], ""),
        ([0.5, 0], [2, 0], "faster, higher speed-up"),
        ([0.5, 0.8], [2, 0], ""),
        ([2, 0], [4, 0], "slower"),
        ([1, 0], [1, 0], "lower speed-up"),
    ],
)
def test_compare_marks_changes_that_exceed_the_noise(elukit_timing, eager_timing, verdict):
    a = create_result(rows=[create_timed_row(elukit=[1, 0], eager=[2, 0], compile=[0.1, 0])])
    b = create_result(rows=[create_timed_row(elukit=elukit_timing, eager=eager_timing)])
    assert create_comparison_tables(a, b)[0].rows[0][1] == verdict


def test_compare_marks_memory_an_error_that_was_zero_and_a_failure():
    def compare_rows(a, b):
        return create_comparison_tables(*(create_result(rows=[row]) for row in (a, b)))

    row = create_timed_row(elukit=[1, 0])
    assert compare_rows(row, row | {"memory": {"elukit": 10**9}})[0].rows[0][1] == "larger"
    exact, inexact = ({"activation": "elu", "ulp": {"elukit": [0, ulp]}} for ulp in (0, 2e7))
    assert [line[2] for line in compare_rows(exact, inexact)[0].rows] == ["", "higher"]
    assert compare_rows(row, row | {"failed": "wrong"})[-1].rows[0][1] == "failed in B: wrong"


def test_compare_names_each_run_and_lists_unpaired_cases():
    output = run_command(
        "compare",
        STORED_RESULT_PATH,
        write_result(rows=[create_row()], label="[b]new", commit="abc1234"),
    )
    assert "Measured in one run only" in output and "[b]new" in output and "abc1234" in output
    assert "no measured case in common" in run_command(
        "compare", STORED_RESULT_PATH, write_result(rows=[]), status=2
    )
    assert "different studies" in run_command(
        "compare", STORED_RESULT_PATH, write_result(study="models"), status=2
    )
