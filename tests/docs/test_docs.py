"""The manual is true: its commands run or at least parse, its Python runs, and its links lead somewhere.

test_guides.py runs the guides.
"""

import argparse
import contextlib
import inspect
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from docs.guide import CHANGES_THE_MACHINE, PROMPT
from docs.pages import GUIDES, PAGES, blocks_of, tokens_of
from support import CHECKOUT, DEADLINE_SECONDS
from support.bench import changed
from vgpu.cli import daemon, main, run, slice_options
from vgpu.cli.frame import UsageError
from vgpu.errors import VgpuError

PROGRAMS = ("vgpu", "vgpu-run", "vgpud")
# To these, "vgpu" is the name of a folder, a package, a release or a unit.
NOT_LAUNCHERS = ("cd", "git", "helm", "pip", "pipx", "printf", "systemctl")
ROOT_PROMPT = "# "

# A command in a block must match one of these, and is then only parsed; or else RUNNABLE, and is run.
REASONS_NOT_TO_RUN = {
    r"^# |\bsudo ": "needs root, and changes root's folders",
    CHANGES_THE_MACHINE: "changes the machine",
    r"\b(podman|docker|apptainer) ": "needs a container engine",
    r"^(helm|kubectl) ": "needs a Kubernetes cluster",
    r"^srun ": "needs a Slurm cluster",
    r"^systemd-run ": "needs a systemd session",
    r"^(git clone|cd vgpu$|(\S*/)?pipx? install|(\.|source) \S*activate)": "installs what is under test",
    r"^\./build\.sh ": "installs packages, and would start these tests again",
    r"^\S*python3? benchmarks/": "takes minutes, and wants an idle machine",
    r"grpc_tools": "rewrites files of the checkout",
    r"\bvgpu sim fetch": "downloads 120 MB",
    r"\bvgpu jupyter": "changes the kernels in the reader's home",
    r"\bvgpu top": "needs a terminal",
    r"^(\S*/)?vgpud\b": "serves a fixed port until it is stopped",
}
RUNNABLE = re.compile(
    r"(\w+=(\$\(.*?\)|\S)* +)*((\.venv/bin/)?vgpu(-run)?|python train\.py|cp|eval|export)( |$)"
)
# What a page takes for granted before a command.
PREPARATIONS = dict.fromkeys(
    ("vgpu resize train", "vgpu kill train"),
    "vgpu ps | grep -qw ^train || vgpu create train --memory 16G --cores 25",
)

# Stands for each program that the reader brings. It needs the GPU to work wherever the page starts it.
WORKLOAD = """#!{python}
import ctypes
hip, memory, size = ctypes.CDLL({hip!r}), ctypes.c_void_p(), ctypes.c_size_t(64 << 20)
assert hip.hipMalloc(ctypes.byref(memory), size) == 0
assert hip.hipMemset(memory, 0, size) == 0
"""
WORKLOAD_NAMES = ("train.py", "app.py", "my-hip-program", "bin/vllm", "bin/llama-server")


def commands_of(text):
    """The shell commands of a page's blocks, in order. One for root keeps its prompt."""
    for block in blocks_of(text):
        lines = [line.strip() for line in block.content.replace("\\\n", " ").splitlines() if line.strip()]
        if block.info == "console" or lines[0].startswith("$ "):
            yield from (re.sub(r"^[a-z]*\$ ", "", line) for line in lines if PROMPT.fullmatch(line))
        elif block.info in ("sh", "bash", "shell") or block.type == "code_block":
            messages = tuple(f"{program}: " for program in PROGRAMS)
            yield from (line for line in lines if not line.startswith(("#", *messages)))


def reason_not_to_run(command):
    return next((why for pattern, why in REASONS_NOT_TO_RUN.items() if re.search(pattern, command)), None)


def invocations_of(command):
    """The words of each call of a vgpu program in a command line, also behind a launcher or in $(...)."""
    for inner in re.findall(r"\$\(([^()]*)\)", command):
        yield from invocations_of(inner)
    lexer = shlex.shlex(re.sub(r"\$\([^()]*\)", "OUTPUT", command), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    simple_commands = [[]]
    for word in lexer:
        if word and set(word) <= set(lexer.punctuation_chars):
            simple_commands.append([])
        else:
            simple_commands[-1].append(word)
    for words in simple_commands:
        if words and Path(words[0]).name not in NOT_LAUNCHERS:
            names = [Path(word).name for word in words]
            yield from ([name, *words[at + 1 :]] for at, name in enumerate(names) if name in PROGRAMS)


def parse(words):
    program, *rest = words
    if "--help" in rest:
        return
    if program == "vgpud":
        daemon._parser().parse_args(rest)
    elif program == "vgpu-run":
        slice_options.request_from(run.make_parser().parse_args(rest))
    elif rest := main._top_parser().parse_args(rest).words:
        if rest[0] not in main.COMMANDS:
            raise UsageError(f"there is no command {rest[0]!r}")
        arguments = main.command_parser(rest[0]).parse_args(rest[1:])
        if rest[0] == "create":
            slice_options.request_from(arguments)


def parse_problems(command):
    for words in invocations_of(command.removeprefix(ROOT_PROMPT)):
        try:
            parse(words)
        except VgpuError as error:
            yield f"{command}: {error}"


def runnable_commands(text):
    return [command for command in commands_of(text) if not reason_not_to_run(command)]


def furnish(bench):
    """Makes the bench's folder the reader's, and returns the environment of their shell."""
    hip = min(bench.runtime.library_folder.glob("libamdhip64.so*"))
    (bench.folder / "bin").mkdir()
    for name in WORKLOAD_NAMES:
        (bench.folder / name).write_text(WORKLOAD.format(python=sys.executable, hip=str(hip)))
        (bench.folder / name).chmod(0o755)
    for name in ("tests", "deploy"):
        (bench.folder / name).symlink_to(CHECKOUT / name)
    (bench.folder / ".venv").symlink_to(sys.prefix)
    (bench.folder / "workloads.yaml").symlink_to(CHECKOUT / "tests/placement/workloads.yaml")
    variables = {
        "PATH": f"{bench.folder / 'bin'}{os.pathsep}{bench.environment['PATH']}",
        "HIP_DEVICE_MEMORY_SHARED_CACHE": bench.folder / "ledger",
        "SLURM_JOB_ID": "42",
    }
    return changed(bench.environment, variables)


def run_in_order(bench, commands):
    """In one shell, which stops at the first failure. Returns its status and a transcript."""
    script = ["set -euo pipefail"]
    for command in commands:
        assert RUNNABLE.match(command), f"add {command!r} to RUNNABLE or to REASONS_NOT_TO_RUN"
        script += [line for start, line in PREPARATIONS.items() if command.startswith(start)]
        script += [f"echo {shlex.quote('$ ' + command)}", command]
    script.append("for job in $(jobs -p); do wait $job; done")
    with (bench.folder / "transcript").open("w+") as transcript:
        shell = subprocess.Popen(
            ["bash", "-c", "\n".join(script)],
            env=furnish(bench),
            cwd=bench.folder,
            stdin=subprocess.DEVNULL,
            stdout=transcript,
            stderr=transcript,
            start_new_session=True,
        )
        try:
            shell.wait(2 * DEADLINE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        transcript.seek(0)
        return shell.returncode, transcript.read()


def anchors_of(text):
    """As GitHub makes them."""
    tokens, seen = tokens_of(text), Counter()
    for position, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[position + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def dead_links(page):
    for token in tokens_of(page.read_text()):
        link = urlsplit(token.attrGet("href") or token.attrGet("src") or "")
        target = page.parent / unquote(link.path) if link.path else page
        if link.scheme or token.type not in ("link_open", "image"):
            continue
        if not target.exists() or (link.fragment and link.fragment not in anchors_of(target.read_text())):
            yield link.geturl()


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=() if page.stem in ("README", "commands") else pytest.mark.slow
        )
        for page in PAGES
        if page.parent != GUIDES and runnable_commands(page.read_text())
    ],
)
def test_commands_succeed(page, bench):
    status, transcript = run_in_order(bench, runnable_commands(page.read_text()))
    assert status == 0, transcript


@each_page
def test_commands_parse(page):
    text = page.read_text()
    commands = list(commands_of(text))
    unmarked = [b.content for b in blocks_of(text) if b.type == "fence" and b.info in ("", "text")]
    assert not re.findall(r"^vgpu(?:-run|d)? .*", "".join(unmarked), re.MULTILINE), "mark its block as sh"
    units = "".join(block.content for block in blocks_of(text) if block.info == "ini")
    commands += re.findall(r"^Exec\w+=(.*)", units, re.MULTILINE)
    assert [problem for command in commands for problem in parse_problems(command)] == []
    actions = re.findall(r"^  (\w+) ", (CHECKOUT / "build.sh").read_text(), re.MULTILINE)
    assert set(re.findall(r"\./build\.sh ([a-z]+)", text)) <= set(actions)


@each_page
def test_commands_named_in_the_text_exist(page):
    """Code in a sentence or a table is not run: it has placeholders, or names only a command or an option."""
    spans = [token.content for token in tokens_of(page.read_text()) if token.type == "code_inline"]
    calls = [re.sub(r"[\[\]]", "", span) for span in spans if re.search(r"(^|\$\()vgpu(-run|d)? ", span)]
    problems = [problem for call in calls for problem in parse_problems(call)]
    is_fragment = re.compile(r"arguments are required|expected one argument|--\w+ '[A-Z]+'").search
    assert [problem for problem in problems if not is_fragment(problem)] == []


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(block.content, id=f"{page.name}:{block.map[0] + 1}")
        for page in PAGES
        if page.parent != GUIDES
        for block in blocks_of(page.read_text())
        if block.info == "python"
    ],
)
def test_python_examples_run(code, bench, request, monkeypatch):
    environment = furnish(bench)
    if name := re.search(r"^def (test_\w+)", code, re.MULTILINE):
        monkeypatch.chdir(bench.folder)
        exec(code, namespace := {})
        example = namespace[name[1]]
        example(*map(request.getfixturevalue, inspect.signature(example).parameters))
    else:
        done = bench.run(sys.executable, "-c", code, **environment)
        assert done.returncode == 0, done.stderr


@each_page
def test_links_resolve(page):
    assert list(dead_links(page)) == []


def options_of(parser):
    for action in parser._actions:
        if action.help != argparse.SUPPRESS:
            yield from (option for option in action.option_strings if option.startswith("--"))
        if isinstance(action.choices, dict):
            for action_parser in action.choices.values():
                yield from options_of(action_parser)


def test_every_command_and_option_is_documented():
    """An option must stand on a page that names its command."""
    parsers = {f"vgpu {name}": main.command_parser(name) for name in main.COMMANDS}
    parsers |= {"vgpu-run": run.make_parser(), "vgpud": daemon._parser()}
    texts = [page.read_text() for page in PAGES]
    missing = [
        f"{command} {option}"
        for command, parser in parsers.items()
        for option in options_of(parser)
        if not any(command in text and re.search(rf"{option}(?![\w-])", text) for text in texts)
    ]
    assert missing == []


def test_the_readme_links_to_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(CHECKOUT)})" not in readme] == []


def test_troubleshooting_quotes_real_messages():
    files = [*(CHECKOUT / "pyhooks").rglob("*.py"), *(CHECKOUT / "csrc").rglob("*.c")]
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    cells = re.findall(r"^\| (`.*?`) \|", (CHECKOUT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote.removeprefix("vgpu: ") for cell in cells for quote in re.findall("`(.*?)`", cell)]
    assert len(quotes) > 20
    assert [part for quote in quotes for part in quote.split(" ... ") if part not in source] == []


@pytest.mark.parametrize(
    "command",
    [
        "srun --gres=shard:1 vgpu-run --memroy 1G -- true",
        "vgpu-run --memory lots -- podman run IMAGE",
        "sudo vgpu create web --cores 250",
        "docker run $(vgpu container-arguments web) IMAGE",
        "kubectl exec POD -- vgpu ps --jsno",
        "vgpud --port 1",
    ],
)
def test_a_mistake_is_noticed_in_a_command_that_cannot_run(command):
    assert reason_not_to_run(command)
    assert list(parse_problems(command))


def test_a_command_that_fails_is_noticed(bench):
    status, transcript = run_in_order(bench, ["vgpu remove absent | cat", "vgpu devices"])
    assert status == 1
    assert "no slice named 'absent'" in transcript


def test_a_dead_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `A` b.c\n\n| x |\n|---|\n| [1](#a-bc) [2](page.md#gone) ![3](gone.png) |\n")
    assert list(dead_links(page)) == ["page.md#gone", "gone.png"]


def test_the_slurm_page_shows_real_output(bench):
    [block] = [b for b in blocks_of((CHECKOUT / "docs/slurm.md").read_text()) if b.info == "console"]
    assert run_in_order(bench, list(commands_of(f"```console\n{block.content}```"))) == (0, block.content)


def test_the_slurm_page_s_sizes_fit_four_shards(bench):
    shard = {"SLURM_SHARD_MEM_PER_GPU": "49152M"}
    assert " 12 GiB," in bench.vgpu_run("--cores", "25", "--dry-run", **shard).stdout
    three_jobs = bench.vgpu("create", "others", "--memory", "144G", "--cores", "75")
    assert three_jobs.returncode == 0, three_jobs.stderr
    assert bench.vgpu_run("--memory", "100%", "--cores", "25", "--dry-run", **shard).returncode == 125
    assert bench.vgpu("resize", "others", "--memory", f"{3 * (49152 * 99 // 100)}m").returncode == 0
    assert bench.vgpu_run("--memory", "99%", "--cores", "25", "--dry-run", **shard).returncode == 0
