import re
import subprocess

from cluster import ROOT


def commands(cluster):
    return re.findall(r"(?m)^  (\w+) ", cluster.run("--help").stdout)


def test_version(cluster):
    assert re.match(r"baton \d+\.\d+\.\d+ \(commit \S+, (CPU only|CUDA for sm_)", cluster.run("--version").stdout)


def test_mistyped_words_get_suggestions(cluster):
    assert "unknown command sevre; did you mean serve?" in cluster.run("sevre", status=2).stderr
    assert "did you mean --cache-ram?" in cluster.run("serve", "--cacheram", "1G", status=2).stderr


def test_help_and_docs_show_only_options_that_exist(cluster):
    helps = {name: cluster.run(name, "--help").stdout for name in commands(cluster)}
    assert "serve" in helps and all("Examples:" in text for text in helps.values())
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/systemd/*")]
    for text in [*helps.values(), *(path.read_text() for path in files)]:
        for name, rest in re.findall(rf"baton ({'|'.join(helps)})\b([^\n`|#;]*)", text.replace("\\\n", "")):
            for option in set(re.findall(r"(?<= )--[a-z-]+", rest)) - {"--help"}:
                assert f"{option} " in helps[name].split("Examples:")[0].replace("\n", " "), f"baton {name}{rest}"


def test_the_binary_needs_only_the_c_library(cluster):
    needed = re.findall(r"NEEDED +(\S+)", subprocess.check_output(["objdump", "-p", cluster.binary], text=True))
    assert needed and all(re.match(r"(lib(c|m|dl|rt|pthread|[at]san|ubsan)\.so|ld-linux)", name) for name in needed)
