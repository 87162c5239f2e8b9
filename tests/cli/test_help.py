"""Help, usage errors and shell completion."""

import io
import os
import re
import shlex
import subprocess

import pytest

from cli.commands import VGPU, assert_refused
from support import need_program
from support.bench import Launcher
from vgpu.cli import main, run


def test_every_command_has_examples_and_they_parse():
    parsers = {f"vgpu {name}": main.command_parser(name) for name in main.COMMANDS}
    parsers["vgpu-run"] = run.make_parser()
    for parser in parsers.values():
        examples = parser.format_help().partition("examples:\n")[2].splitlines()
        assert examples, parser.prog
        for example in examples:
            line = shlex.join(shlex.split(re.split(r" [|>&]", example)[0], comments=True))
            for program in parsers:
                if line.removeprefix("sudo ").startswith(f"{program} "):
                    parsers[program].parse_args(shlex.split(line.partition(program)[2]))


def test_usage_errors(bench):
    assert_refused(bench.vgpu("devcies"), "did you mean devices?", status=2)
    assert_refused(bench.vgpu("resize", "job"), "--memory", "vgpu resize --help", status=2)
    assert bench.vgpu("--version").stdout.startswith("vgpu ")
    assert "resize" in bench.vgpu("--help").stdout


def test_a_closed_pipe_is_no_error_to_report(bench):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [VGPU, "devices"], env=bench.command_environment, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("vgpu re", ["resize", "remove"]),
        ("vgpu-run --memory 1G --co", ["--cores"]),
        ("vgpu-run --priority ", ["high", "low"]),
        ("vgpu-run --simulate mi32", ["mi325x"]),
        ("vgpu-run --slice ", ["web"]),
        ("vgpu remove w", ["web"]),
        ("vgpu sim fe", ["fetch"]),
        ("vgpu-run --memory ", []),
        ("vgpu-run -- python --co", []),
    ],
)
def test_completions(bench, capsys, monkeypatch, line, expected):
    if "web" in expected:
        bench.vgpu("create", "web", "--memory", "1G")
    monkeypatch.setattr(os, "environ", bench.command_environment)
    monkeypatch.setattr("sys.stdin", io.StringIO(line.replace(" ", "\n") + "\n"))
    assert main.main(["completion", "bash", "--complete"]) == 0
    assert capsys.readouterr().out.split() == expected


SHELL_TRIALS = {
    "bash": """eval "$(vgpu completion bash)"; COMP_WORDS=(vgpu-run --co); COMP_CWORD=1
        _vgpu_complete vgpu-run --co vgpu-run; echo "${COMPREPLY[@]}" """,
    "fish": "vgpu completion fish | source; complete -C 'vgpu-run --co'",
    "zsh": """zmodload zsh/zpty; zpty shell zsh -f
        zpty -w shell 'autoload compinit; compinit -uD; eval "$(vgpu completion zsh)"'
        zpty -w shell $'vgpu-run --co\\t\\C-aprint -r got$((1+1)) '
        zpty -r shell line '*got2 vgpu-run*'$'\\n'; zpty -d shell
        print -r -- ${${(z)${line//$'\\r'}##*got2}[2]}""",
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(shell, marks=pytest.mark.slow) for shell in ("zsh", "fish"))]
)
def test_real_shells_complete(bench, shell):
    launcher = Launcher(bench, bench.command_environment)
    done = launcher.run(need_program(shell), "-c", SHELL_TRIALS[shell], HOME=bench.folder)
    assert done.stdout.split() == ["--cores"], done.stderr
