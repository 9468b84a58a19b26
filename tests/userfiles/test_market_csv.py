import pytest

from fedlib.errors import InputError
from fedlib.userfiles.selecting import market_csv

EXPECTED = [("a.pt", 0.93, 1200), ("bé.pt", 0.575, 80)]


@pytest.fixture
def read(tmp_path):
    for name, _, _ in EXPECTED:
        (tmp_path / name).touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "market.csv").write_bytes(text.encode(encoding))
        return [(e.file, e.score, e.size) for e in market_csv.read_market_csv(tmp_path)]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "file,score,size\na.pt,0.93,1200\nbé.pt,0.575,80\n",
        "sep=;\r\nfile;score;size\r\na.pt;0,93;1.200\r\n;;\r\nbé.pt;0,575;80,0\r\n",
        'Our models, by "file", May\n\n SIZE , Notes,File ,Score\n"1,200","x,\ny",a.pt,93%\n'
        "\n80,,bé.pt,57.5 %",
        "file\tscore\tsize\ra.pt\t93\t1 200\rfile\tscore\tsize\rbé.pt\t57,5\t8e1\r",
        ',file,Score (%),size,\n0,a.pt,93,"1,200.00",\n1,bé.pt,"57.5",80.000,\n',
    ],
)
def test_every_spelling_gives_the_same_market(read, text, encoding):
    assert read(text, encoding) == EXPECTED


@pytest.mark.parametrize(
    ("sign", "small"), [("", "0.9"), ("%", "0.9"), ("", "0.88"), ("%", "1"), (".0%", "1")]
)
def test_a_fraction_among_percentages_is_refused_by_its_row(read, sign, small):
    with pytest.raises(InputError, match=rf"row 3 \(bé.pt\).*Write {small}% or"):
        read(f"file,score,size\na.pt,93{sign},1200\nbé.pt,{small},80")


def test_a_cell_that_lacks_only_the_percent_format_is_read(read):
    assert read("file,score,size\na.pt,93.0%,1200\nbé.pt,0.575,80") == EXPECTED


def test_a_percent_sign_settles_small_scores(read):
    assert read("file,score,size\na.pt,0.5%,1")[0][1] == 0.005
    assert read("file,score %,size\na.pt,1,1")[0][1] == 0.01


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c.pt,90,5", r"\(c.pt\): this checkpoint is missing"),
        ("./a.pt,90,5", "duplicate of row 3"),
        (",90,5", "the file is blank"),
        ("bé.pt,1,5", "Write 1% or 100%"),
        ("bé.pt,0,9,5", "more cells than the header"),
        ("bé.pt,90", "the size is ''"),
        *((f"bé.pt,{bad},5", f"the score is '{bad}'") for bad in ("NaN", "inf", "", "-1", "101")),
        *((f"bé.pt,90,{bad}", f"the size is '{bad}'") for bad in ("0", "-3", "2.5", "1e99", "nan")),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(InputError, match=f"market.csv, row 4.*{message}"):
        read(f"Title\nfile,score,size\na.pt,93,1200\n{row}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column called file or score or size"),
        ("file,accuracy,size\na.pt,1,1", "no column called score"),
        ("file,score,size,Score\na.pt,1,1,1", "two columns called score"),
        ("file,score,size\n,,\n", "lists no models"),
        ("file;score;size\na.pt;93;1.000", "can be read two ways"),
        pytest.param("file,score,size\n" + "x,1,1\n" * 20_001, "limit of 20,000", id="long"),
    ],
)
def test_a_bad_file_is_named(read, text, message):
    with pytest.raises(InputError, match=f"market.csv.*{message}"):
        read(text)


@pytest.mark.parametrize("summary", ["Total,1.505,1280", "Total,,1280", "Mean,0.7525,640"])
def test_a_summary_row_is_blamed_and_no_other(read, summary):
    with pytest.raises(InputError, match=r"row 4 \((Total|Mean)\).*remove the row"):
        read(f"file,score,size\na.pt,0.93,1200\nbé.pt,0.575,80\n{summary}")


def test_a_folder_without_one(tmp_path):
    with pytest.raises(InputError, match=r"market.csv is missing.*file, score, size"):
        market_csv.read_market_csv(tmp_path)
