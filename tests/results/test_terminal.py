import io

from rich.console import Console

import logprobe as lp
from logprobe.results.display import terminal
from logprobe.results.display import terminal as progress


def drawn(renderable, colour=None):
    console = Console(file=io.StringIO(), width=300, color_system=colour, no_color=False)
    console.print(renderable)
    return console.file.getvalue()


def test_text_is_neither_markup_nor_control_codes(causal):
    tables = lp.score(causal, ["[bold]a[/bold] :smile: \x1b[2J\x9b\x07", "two"]).tables
    for renderable in (
        terminal.coloured_texts(tables["texts"], tables["tokens"], False),
        terminal.rows(tables["texts"]),
    ):
        assert "[bold]a[/bold] :smile: ␛[2J\ufffd␇" in drawn(renderable)


def test_unscored_tokens_are_gray_and_long_text_is_cut_with_a_note(causal):
    tables = lp.score(causal, "The" + " keys" * 2500, bos=False).tables
    shown = drawn(terminal.coloured_texts(tables["texts"], tables["tokens"], False), "truecolor")
    assert "48;2;200;200;200mThe" in shown
    assert "Showing 2,000 of 2,501 tokens" in shown


def test_the_bar_waits_for_long_work(capsys, monkeypatch):
    for patience, shown in [(3600, False), (-1, True)]:
        monkeypatch.setattr(progress, "_PATIENCE_SECONDS", patience)
        with progress.progress_bar("Scoring", True) as report:
            report(1, 4)
        out, err = capsys.readouterr()
        assert out == ""
        assert ("25%" in err and "left" in err) == shown
