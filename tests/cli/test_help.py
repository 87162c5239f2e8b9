"""Help, usage errors and shell completion."""

import os
import re
import shlex
import subprocess

import pytest

from cli.commands import VGPU, assert_refused
from support import need_program
from support.bench import Launcher
from vgpu.cli import main, run

pytestmark = pytest.mark.driver_only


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
        ("vgpu re", ["report", "resize", "remove"]),
        ("vgpu-run --memory 1G --co", ["--cores"]),
        ("vgpu-run --priority ", ["high", "normal", "low"]),
        ("vgpu-run --simulate mi32", ["mi325x"]),
        ("vgpu-run --slice ", ["web"]),
        ("vgpu remove w", ["web"]),
        ("vgpu sim fe", ["fetch"]),
        ("vgpu jupyter in", ["install"]),
        ("vgpu jupyter install --sl", ["--slice"]),
        ("vgpu jupyter install --python tr", ["train.py"]),
        ("vgpu-run --simulate=mi32", ["mi325x"]),
        ("vgpu plan tr", ["train.py"]),
        ("vgpu-run -- mktem", ["mktemp"]),
        ("vgpu-run -- python tr", ["train.py"]),
        ("vgpu-run -- python --co", []),
    ],
)
@pytest.mark.slow
def test_completions(bench, line, expected):
    if "web" in expected:
        bench.vgpu("create", "web", "--memory", "1G")
    assert complete_in_bash(bench, line) == expected


def complete_in_bash(bench, line):
    script = """eval "$(vgpu completion bash)"; cd "$(mktemp -d -p "$HOME")"; touch train.py
        COMP_LINE=$0; COMP_POINT=${#0}; read -r _ call <<< "$(complete -p "${0%% *}" | grep -o -- '-F .*')"
        $call; echo "${COMPREPLY[@]}" """
    launcher = Launcher(bench, bench.command_environment)
    return launcher.run("bash", "-c", script, line, HOME=bench.folder).stdout.split()


def test_completion_follows_a_simulate_before_the_command(bench):
    bench.vgpu("--simulate", "mi210", "create", "web", "--memory", "1G")
    assert complete_in_bash(bench, "vgpu --simulate mi210 remove w") == ["web"]
    assert complete_in_bash(bench, "vgpu --simulate nonsense remove w") == []


def test_a_script_saved_from_the_first_release_still_completes(bench):
    for words, expected in (
        ("vgpu\nre\n", "report\nresize\nremove"),
        ("vgpu-run\n--priority\n\n", "high\nnormal\nlow"),
    ):
        command = [VGPU, "completion", "bash", "--complete"]
        assert (
            subprocess.check_output(command, input=words, env=bench.command_environment, text=True)
            == expected
        )


SHELL_TRIALS = {
    "fish": "vgpu completion fish | source; complete -C 'vgpu-run --co' | cut -f1",
    "zsh": """zmodload zsh/zpty; zpty shell zsh -f
        zpty -w shell 'autoload compinit; compinit -uD; eval "$(vgpu completion zsh)"'
        zpty -w shell $'vgpu-run --co\\t\\C-aprint -r got$((1+1)) '
        zpty -r shell line '*got2 vgpu-run*'$'\\n'; zpty -d shell
        print -r -- ${${(z)${line//$'\\r'}##*got2}[2]}""",
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELL_TRIALS)
def test_real_shells_complete(bench, shell):
    launcher = Launcher(bench, bench.command_environment)
    done = launcher.run(need_program(shell), "-c", SHELL_TRIALS[shell], HOME=bench.folder)
    assert done.stdout.split() == ["--cores"], done.stderr
