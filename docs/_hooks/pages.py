"""A MkDocs hook that adds the pages at the repository's root, and the command reference."""

import inspect
import itertools
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from kvlab.cli.app import app

ROOT_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
LINK = re.compile(r"\[([^\[\]]*)\]\((?!\w+:)([^)#]+)(#[^)]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    pages = {
        page: LINK.sub(_site_link, (root / name).read_text(encoding="utf-8"))
        for name, page in ROOT_PAGES.items()
    }
    sections = _commands(typer.main.get_command(app), "kvlab")
    pages["reference/commands.md"] = "\n\n".join(["# Commands", *sections])
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def _site_link(link: re.Match[str]) -> str:
    """Points a root page's link into the site. One to any other file is left as its text."""
    text, path, anchor = link[1], posixpath.normpath(link[2]), link[3] or ""
    if path in ROOT_PAGES or path.startswith("docs/"):
        return f"[{text}]({ROOT_PAGES.get(path, path.removeprefix('docs/'))}{anchor})"
    return text


def _commands(group: Any, prefix: str) -> Iterator[str]:
    for word, command in group.commands.items():
        name = f"{prefix} {word}"
        if hasattr(command, "commands"):
            yield from _commands(command, name)
            continue
        summary, _, example = inspect.cleandoc(command.help).partition("Example: ")
        yield from (f"## {name}", _escaped(summary), f"```sh\n{example}\n```")
        context = typer.Context(command)
        for heading, flags in itertools.groupby(command.params, lambda x: x.rich_help_panel):
            rows = [f"| {heading.capitalize()} | |", "|---|---|"]
            for usage, text in (flag.get_help_record(context) for flag in flags):
                rows.append(f"| `{usage}` | {_escaped(text)} |")
            yield "\n".join(rows)


def _escaped(text: str) -> str:
    """Escapes what Markdown would read as markup in plain text, outside its `code` spans."""
    pieces = re.split("(`[^`]*`)", text)
    pieces[::2] = (re.sub(r"[<>*_|\[\]\\]", lambda x: f"&#{ord(x[0])};", y) for y in pieces[::2])
    return "".join(pieces)
