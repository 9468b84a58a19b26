"""`make report`: write the report into a folder, and refresh the pages of the results under it.

Nothing is trained, and no table changes.
"""

import re
import sys
from base64 import b64decode
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from fedlib.experiments.run import pages
from fedlib.files import write_together
from fedlib.report.page import html_page
from fedlib.runs.manifest import rewrite_pages

HERE = Path(__file__).resolve().parent
TITLE = "Do DeDES and pFedLA reproduce?"


def executed_notebook() -> nbformat.NotebookNode:
    notebook = nbformat.read(HERE / "report.ipynb", as_version=4)
    with TemporaryDirectory() as private:  # sockets in it are out of other users' reach
        kernel = AsyncKernelManager(transport="ipc", ip=f"{private}/kernel")
        client = NotebookClient(notebook, km=kernel, resources={"metadata": {"path": HERE}})
        return client.execute(cleanup_kc=True)


def report_files(notebook: nbformat.NotebookNode) -> dict[str, bytes]:
    """The report as Markdown and as HTML, and its pictures, by path. Code is left out."""
    blocks, files = [], {}
    for cell in notebook.cells:
        if cell.cell_type == "markdown" and "about" not in cell.metadata.get("tags", []):
            blocks.append(cell.source)
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "text/markdown" in data:
                blocks.append(data["text/markdown"])
            if "image/png" in data:
                files[output.metadata["file"]] = b64decode(data["image/png"])
    text = "\n\n".join(block.strip() for block in blocks) + "\n"
    files["README.md"] = text.encode()
    # A browser shows Markdown as source, so the HTML links to the other folders' HTML.
    for_browser = re.sub(r"(\]\(\w[\w/-]*)/README\.md", r"\1/index.html", text)
    files["report.html"] = html_page(for_browser, TITLE, "README.md", narrow=True).encode()
    return files


def main(folder: Path) -> None:
    for manifest in sorted(folder.glob("**/manifest.json")):
        rewrite_pages(manifest.parent, pages)
    files = report_files(executed_notebook())
    write_together((folder / name, content) for name, content in files.items())
    print(folder / "README.md")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
