"""A finished figure, in the forms in which it is kept and shown."""

import base64
import html
import io
from dataclasses import dataclass
from typing import Any

import matplotlib.pyplot as plt
from PIL import Image


@dataclass(frozen=True, repr=False)
class Picture:
    """A finished figure. In a notebook it shows as a small image above its caption."""

    png: bytes
    pdf: bytes
    caption: str

    @classmethod
    def of(cls, drawing: Any, caption: str) -> "Picture":
        """Render and close a matplotlib figure, or the figure of an axes or a seaborn grid."""
        fig = drawing.figure
        fig.draw_without_rendering()
        fig.set_layout_engine("none")  # laid out once, for both files
        box = fig.get_tightbbox().padded(0.05)
        png, pdf = io.BytesIO(), io.BytesIO()
        fig.savefig(png, format="png", dpi=150, bbox_inches=box)
        # Without a date, the same figure always gives the same file.
        fig.savefig(pdf, format="pdf", metadata={"CreationDate": None}, bbox_inches=box)
        plt.close(fig)
        return cls(png.getvalue(), pdf.getvalue(), caption)

    def files(self, id: str) -> dict[str, bytes]:
        """What a results folder keeps of it, by path."""
        return {f"figures/{id}.png": self.png, f"figures/{id}.pdf": self.pdf}

    def __repr__(self) -> str:
        return self.caption

    def _small_png(self) -> bytes:
        """The image with fewer pixels and colours, since a notebook stores what it shows."""
        image = Image.open(io.BytesIO(self.png)).convert("RGB")
        width = min(1000, image.width * 2 // 3)
        image.thumbnail((width, 10 * width), Image.Resampling.LANCZOS)
        small = io.BytesIO()
        image.quantize(256, Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
        return small.getvalue()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        encoded = base64.b64encode(self._small_png()).decode()
        display({"image/png": encoded, "text/plain": "<figure>"}, raw=True)
        caption = f"<p><em>{html.escape(self.caption)}</em></p>"
        display({"text/html": caption, "text/plain": self.caption}, raw=True)
