"""The notebooks as people use them: read, run out of order, and given other parameters."""

import ast
import builtins
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import yaml
from cells import Session, skip_rendering
from scipy.stats import spearmanr

from fedlib.errors import InputError
from fedlib.experiments import papers
from fedlib.experiments.papers import GUIDE
from fedlib.runs import manifest
from fedlib.runs.notebook import all_notebooks, find

ROOT = Path(__file__).parents[1]
each_notebook = pytest.mark.parametrize("notebook", all_notebooks(), ids=lambda n: n.name)


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    skip_rendering(monkeypatch)
    monkeypatch.setattr(
        "fedlib.userfiles.personalizing.training.MAX_ROUNDS", 4
    )  # nbval trains until done


def tables(folder):
    paths = sorted(folder.glob("tables/*.csv"))
    return {path.name: path.read_text() for path in paths if path.stem not in GUIDE.timings}


@each_notebook
def test_it_imports_only_public_names_and_has_short_cells(notebook):
    public = yaml.safe_load((ROOT / "tests" / "public.yaml").read_text())
    tree = ast.parse("\n".join(notebook.code))
    imported = {
        alias.asname or alias.name: f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name: path for name, path in imported.items() if path.startswith("fedlib")}
    modules = {name for name, path in ours.items() if path not in public}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    through = [node for node in attributes if getattr(node.value, "id", None) in modules]
    assert modules - {node.value.id for node in through} == set()
    assert {f"{ours[node.value.id]}.{node.attr}" for node in through} - public.keys() == set()
    assert [node.attr for node in attributes if node.attr.startswith("_")] == []
    assert max(source.count("\n") for source in notebook.code) < 40
    assert notebook.code[-1] == "run.finish()"


def names_in(source):
    """What a cell binds, and what it reads before binding, outside functions and comprehensions."""
    bound, read = set(), set()

    def visit(node, local):
        if isinstance(node, ast.FunctionDef):
            bound.add(node.name)
        if isinstance(
            node,
            ast.FunctionDef
            | ast.Lambda
            | ast.ListComp
            | ast.DictComp
            | ast.SetComp
            | ast.GeneratorExp,
        ):
            parts = list(ast.walk(node))
            local = local | {p.arg for p in parts if isinstance(p, ast.arg)}
            local |= {
                p.id
                for p in parts
                if isinstance(getattr(p, "ctx", 0), ast.Store) and isinstance(p, ast.Name)
            }
        if isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) not in {
            None,
            *bound,
            *local,
        }:
            read.add(node.target.id)
        if isinstance(node, ast.Name) and node.id not in local:
            (bound if isinstance(node.ctx, ast.Store) else set() if node.id in bound else read).add(
                node.id
            )
        children = list(ast.iter_child_nodes(node))
        for child in children[::-1] if isinstance(node, ast.Assign) else children:
            visit(child, local)

    visit(ast.parse(source), frozenset(dir(builtins)))
    return bound, read


@each_notebook
def test_a_name_that_passes_between_cells_is_bound_in_only_one(notebook):
    cells = [names_in(source) for source in notebook.code]
    bindings = Counter(name for bound, _ in cells for name in bound)
    assert {name for _, read in cells for name in read if bindings[name] > 1} == set()
    assert {name for name in notebook.parameters if bindings[name] > 1} == set()


@each_notebook
def test_every_cell_can_be_run_again_after_the_later_ones(notebook, tmp_path):
    session = Session(notebook, out=tmp_path).run()
    first, last = tables(tmp_path), len(notebook.code) - 1
    session.run([*range(last - 1, session.cell("= start("), -1), last])
    assert tables(tmp_path) == first


@pytest.mark.parametrize(("profile", "K"), [("quick", 20), ("standard", 50)])
def test_a_profiles_own_team_size_can_be_passed(profile, K):
    parameters = {"profile": profile, "dataset": "digits", "K": K}
    assert find("06").listing(parameters).profile.oneshot.ensembles[0].K == K
    with pytest.raises(InputError, match=r"lenet market of oneshot\.\w+ has \d+ clients"):
        find("06").listing(parameters | {"K": 999})


def test_finishing_early_keeps_the_earlier_outputs(tmp_path):
    notebook = find("05")
    Session(notebook, out=tmp_path).run()
    outputs = manifest.read(tmp_path)[notebook.name]["outputs"]
    Session(notebook, out=tmp_path).run([0, 1, -1])
    assert manifest.read(tmp_path)[notebook.name]["outputs"] == outputs != {}
    assert "dedes_table1" in (tmp_path / "index.html").read_text()


def test_a_run_by_hand_leaves_committed_results_alone(tmp_path, monkeypatch):
    (tmp_path / "fedlib" / "profiles").mkdir(parents=True)
    (tmp_path / "fedlib" / "profiles" / "quick.yaml").touch()
    committed = tmp_path / "results" / "quick"
    committed.mkdir(parents=True)
    shutil.copy(ROOT / "results" / "quick" / "manifest.json", committed)
    before = (committed / "manifest.json").read_bytes()
    monkeypatch.setenv("FEDLIB_RESULTS", str(committed.parent))
    monkeypatch.setattr("fedlib.experiments.run.checksum", lambda _: "")
    Session(find("00"), profile="quick").run([0, 1, -1])
    assert [path.read_bytes() for path in committed.iterdir()] == [before]
    assert list(manifest.read(committed.with_name("quick-draft"))) == ["00_overview"]


def test_a_ledger_whose_table_changed_says_so_and_its_caption_comes_from_its_tables(tmp_path):
    Session(find("05"), out=tmp_path, partitions="homo").run()
    Session(find("15"), out=tmp_path).run()
    assert "out of date" not in (tmp_path / "index.html").read_text()
    Session(find("05"), out=tmp_path, partitions="homo", seeds=2).run()
    assert "15_claims are out of date" in (tmp_path / "index.html").read_text()
    Session(find("15"), out=tmp_path, profile="quick", dataset="digits").run()
    caption = manifest.read(tmp_path)["15_claims"]["outputs"]["claims"]["table"]
    assert "smoke profile" in caption
    assert pd.read_csv(tmp_path / "tables" / "claims.csv").seeds.max() == 2
    assert "out of date" not in (tmp_path / "index.html").read_text()


def test_coverage_shares_the_main_markets_under_paper():
    given = {"profile": "paper", "dataset": "digits"}
    assert set(find("11").listing(given).parts["main"].values()) == set(
        find("02").listing(given).jobs
    )


def test_one_published_cell_can_be_listed_alone():
    given = {"profile": "paper", "dataset": "digits", "seeds": 1}
    row = find("06").listing(given | {"row": 1, "parts": "table6", "partitions": "homo"}).jobs
    assert [job.oracle for job in row] == [False, True]
    given |= {"parts": "few", "methods": "pfedla", "partitions": "split1"}
    (job,) = find("09").listing(given).jobs
    assert (job.method.label, job.case.clients, job.case.rounds) == ("pFedLA", 10, 600)


def test_any_federation_with_a_plug_in_and_its_setting(tmp_path):
    blend = f"{ROOT / 'notebooks' / 'your_method.py'}:Blend"
    given = {"methods": [blend, "local"], "partitions": ["noniid-lds", "rotated"], "alpha": 0.1}
    given |= {"clients": 4, "samples": 40, "against": "local", "settings": {blend: {"pull": 0}}}
    Session(find("09"), out=tmp_path, **given).run()
    gains = pd.read_csv(tmp_path / "tables" / "pfedla_gains.csv")
    assert gains[["partition", "clients", "method", "over", "value"]].values.tolist() == [
        ["noniid-lds (α = 0.1)", 4, "Blend", "Local", 0],  # with no pull it is Local
        ["rotated", 4, "Blend", "Local", 0],
    ]
    latex = (tmp_path / "tables" / "pfedla_comparison.tex").read_text()
    header, *rows = (line.split(" & ") for line in latex.splitlines() if line.endswith(r"\\"))
    assert header == ["Method", r"Label skew ($\alpha$ = 0.1)", r"Rotated images \\"]
    assert [row[0] for row in rows] == ["Blend", "Local"]
    Session(find("15"), out=tmp_path).run()  # no claim is about these, and none may stumble
    assert set(pd.read_csv(tmp_path / "tables" / "claims.csv").verdict) == {"not run"}


def test_the_ledger_judges_the_published_reading_whichever_is_ahead(tmp_path):
    Session(
        find("09"), out=tmp_path, parts="many", methods=["pfedla", "pfedla-topm", "local"]
    ).run()
    path = tmp_path / "tables" / "pfedla_final.csv"
    final = pd.read_csv(path)
    scores = {"pFedLA": 90, "pFedLA (uploads)": 95, "pFedLA (top-M)": 45, "Local": 50}
    final.assign(value=[scores[method] for method in final.method]).to_csv(path, index=False)
    Session(find("15"), out=tmp_path).run()
    row = pd.read_csv(tmp_path / "tables" / "claims.csv").set_index("id").loc["P1a-many"]
    assert (row.claim, row.effect) == ("With many clients pFedLA (top-M) ends above Local", -5)


def test_an_order_is_correlated_with_the_papers_only_among_three_methods(tmp_path, monkeypatch):
    def as_if_on_digits(id, published=papers.published):
        return published(id).replace({"dataset": {"FashionMNIST": "Digits"}})

    def order(*methods, **changes):
        given = {"clients": 10, "parts": "few", "partitions": "split1", "seeds": 1} | changes
        Session(find("09"), out=tmp_path, methods=["local", *methods], **given).run()
        return pd.read_csv(tmp_path / "tables" / "pfedla_main_order.csv").value.item()

    monkeypatch.setattr(papers, "published", as_if_on_digits)
    assert pd.isna(order("pfedla", "fedavg"))
    correlation = order("pfedla", "fedavg", "fedrep")
    final = pd.read_csv(tmp_path / "tables" / "pfedla_final.csv")
    ours = final.query("metric == 'accuracy_pct'").set_index("method").value
    rising = ["FedAvg", "FedRep", "pFedLA"]  # in the paper's Table 1
    assert correlation == pytest.approx(spearmanr(ours[rising], [1, 2, 3]).statistic)

    # The second seed lacks FedRep, so it ranks fewer methods, and gets no row.
    uneven = tmp_path / "uneven.yaml"
    uneven.write_text("extends: smoke\nseeds: [0, 1]\npersonal: {few: {one_seed: [fedrep]}}\n")
    assert order("pfedla", "fedavg", "fedrep", profile=str(uneven), seeds=None) == correlation
