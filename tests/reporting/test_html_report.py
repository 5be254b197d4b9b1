"""The HTML report and the gallery."""

import contextlib
import html
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import numpy as np
import pytest
from cli_runner import make_cli_runner
from scipy import sparse

import costtogo as ctg
from costtogo.reporting import gallery

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
INJECTION = "</td></script><img src=x onerror=document.title='run'><script>document.title='run'//"


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    run_command = make_cli_runner(tmp_path, monkeypatch, capsys)
    return lambda command: run_command(command.removeprefix("costtogo "), shlex.split)


@pytest.mark.parametrize(
    ("arguments", "figure_count", "expected_texts"),
    [
        ("solve savings", 4, ["19.0174 from state 0", "Proven within", "<dt>storage</dt><dd>5"]),
        ("solve load-frequency", 1, ["K command", "0.76500", "<dt>dt</dt><dd>0.01"]),
        ("solve growth --grid 9 --set shares=5", 2, ["is approximate", "<dt>Value</dt>"]),
        ("train inventory --episodes 50", 3, ["<dt>Optimum</dt><dd>2.5<", "--seed"]),
        ("train bernoulli-bandit --runs 3 --steps 20 --seed 1", 3, ["regret", "mean of 3 runs"]),
        ("sweep inventory --vary horizon=1..3", 1, ["<td>3</td><td>3.7<", "<dt>shelf</dt><dd>2"]),
    ],
)
def test_each_command_writes_a_report_with_its_command_line(
    cli, tmp_path, arguments, figure_count, expected_texts
):
    status, output = cli(f"costtogo {arguments} --report 'a page.html'")
    page = (tmp_path / "a page.html").read_text()
    assert status == 0 and page.count('src="data:image/png') == page.count("src=") == figure_count
    assert [text for text in expected_texts if text not in page] == []
    command = html.unescape(re.findall("<pre>(.*?)</pre>", page)[-1])
    assert command.startswith(f"costtogo {arguments}")
    if "--episodes" in arguments:
        assert cli(command) == (0, output)


def test_an_invalid_report_path_is_rejected_before_loading_the_model(cli):
    assert ".html" in cli("costtogo solve no-such-model --report page.txt")[0]
    assert "no such directory" in cli("costtogo train no-such-model --report none/page.html")[0]


@pytest.mark.slow
def test_report_size_is_bounded_for_a_million_states(tmp_path):
    n, rng = 1_000_000, np.random.default_rng(0)
    transitions = sparse.csr_array(
        (np.ones(2 * n), rng.integers(n, size=2 * n), np.arange(2 * n + 1))
    )
    transitions.resize(2 * n, n)
    pairs = np.divmod(np.arange(2 * n), 2)
    model = ctg.MDP.from_pairs(transitions, rng.random(2 * n), *pairs, horizon=1)
    ctg.report(ctg.solve(model), file := tmp_path / "large.html")
    assert file.stat().st_size < 400_000
    assert "2,000 of 1,000,000" in file.read_text() and "<td>999999<" in file.read_text()


@contextlib.contextmanager
def open_browser(file, profile):
    """Yield a function that evaluates JavaScript in the page. It uses pipes, and no network."""
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
    flags += ["--remote-debugging-pipe", *["--no-sandbox"] * (os.geteuid() == 0)]
    shell = ["sh", "-c", 'exec timeout 90 "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", BROWSER, *flags]
    message_ids, pipes = itertools.count(1), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(shell, start_new_session=True, **pipes) as process:

        def read_until(is_expected):
            while True:
                message_bytes = iter(lambda: process.stdout.read(1) or b"\0", b"\0")
                if is_expected(message := json.loads(b"".join(message_bytes))):
                    return message

        def send_request(method, session=None, **params):
            message = {"id": next(message_ids), "method": method, "params": params}
            message |= {"sessionId": session} if session else {}
            process.stdin.write(json.dumps(message).encode() + b"\0")
            process.stdin.flush()
            return message["id"]

        def call_method(*positional, **params):
            message_id = send_request(*positional, **params)
            return read_until(lambda message: message.get("id") == message_id)["result"]

        def evaluate_script(code):
            response = call_method("Runtime.evaluate", tab, expression=code, returnByValue=True)
            assert "exceptionDetails" not in response, response
            return response["result"].get("value")

        try:
            target = call_method("Target.createTarget", url="about:blank")["targetId"]
            tab = call_method("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
            call_method("Page.enable", tab)
            call_method("Page.navigate", tab, url=file.as_uri())
            while evaluate_script("location.protocol + document.readyState") != "file:complete":
                pass
            yield evaluate_script
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.skipif(BROWSER is None or os.name != "posix", reason="needs Chromium")
def test_in_a_browser_filters_work_and_labels_are_escaped(tmp_path):
    rows = [((n, INJECTION), "wait", (n, INJECTION), 1, 5) for n in range(12)]
    rows += [((n, INJECTION), "<i>sell</i>", (0, INJECTION), 1, n - 0.5) for n in range(12)]
    solution = ctg.solve(ctg.MDP.from_table(rows, discount=0, start=(0, INJECTION)))
    ctg.report(
        solution, file := tmp_path / "page.html", problem={INJECTION: INJECTION}, command=INJECTION
    )
    with open_browser(file, tmp_path / "profile") as evaluate_script:

        def filter_rows(column, text):
            return evaluate_script(f"""{{
                const box = document.querySelectorAll("input")[{column}];
                box.value = {json.dumps(text)};
                box.dispatchEvent(new Event("input", {{bubbles: true}}));
                [...document.querySelectorAll("tbody tr")].filter(row => row.offsetHeight)
                    .map(row => Number(row.cells[0].textContent));
            }}""")

        assert evaluate_script("document.title").startswith("MDP")
        assert evaluate_script("document.querySelectorAll('script, i').length") == 1
        assert evaluate_script("document.querySelector('pre').textContent") == INJECTION
        assert evaluate_script("document.querySelector('tbody td + td').textContent") == INJECTION
        widths = evaluate_script("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 4 and min(widths) > 100
        assert evaluate_script("performance.getEntriesByType('resource').length") == 0
        assert evaluate_script("getComputedStyle(document.querySelector('dl')).display") == "grid"
        assert filter_rows(0, "1") == [1]
        assert filter_rows(0, "<= 7") == list(range(8))
        assert filter_rows(2, "<i>SELL") == [6, 7]
        assert evaluate_script("document.querySelector('output').textContent") == "2 of 12 rows"
        assert filter_rows(0, "") == list(range(6, 12))


def test_the_documented_gallery_matches_the_generated_one(cli, tmp_path, monkeypatch, pytestconfig):
    docs_directory = pytestconfig.rootpath / "docs"
    assert (docs_directory / gallery.PAGE_NAME).read_text() == gallery.render_markdown()
    files = sorted(file.name for file in (docs_directory / gallery.FIGURE_DIRECTORY).iterdir())
    assert files == sorted(entry.file for entry in gallery.ENTRIES)
    monkeypatch.setattr(gallery, "ENTRIES", gallery.ENTRIES[1:2])
    assert cli("costtogo gallery site")[0] == 0
    assert (tmp_path / "site/gallery/savings.png").read_bytes().startswith(b"\x89PNG")


def test_preformatted_blocks_preserve_line_breaks(tmp_path):
    env = ctg.make_env(ctg.problems.Inventory())
    curves = ctg.learning_curves(env, {"<b>": ctg.agents.QLearning(env)}, 5, runs=2, seed=0)
    ctg.report(curves, path := tmp_path / "curves.html", command="first\nsecond\x1b")
    (command,) = re.findall(r"<pre>([^<]*)</pre>", page := path.read_text())
    assert "<td>&lt;b&gt;</td>" in page and "<b>" not in page
    assert command == "first\nsecond\\x1b"
