"""Rewrites the pages of the manual that come from the code. A test fails when they are out of date."""

from pathlib import Path

from jax_npu import config

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTICE = "<!-- Written by tools/generate_docs.py. -->"


def options() -> str:
    def default(value: object) -> str:
        return "unset" if value is None else "off" if value is False else str(value)

    rows = [f"| `{o.variable}` | {o.help} | {o.valid} | {default(o.default)} |" for o in config.OPTIONS]
    introduction = (
        "Options are environment variables. Set them before the program starts. Letter case and surrounding spaces\n"
        'do not matter, and a value that is not valid gets an error from `jax.devices("npu")`.'
    )
    header = ["| Variable | Meaning | Values | Default |", "|---|---|---|---|"]
    return "\n".join([NOTICE, "# Options", "", introduction, "", *header, *rows, ""])


PAGES = {"options.md": options}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
