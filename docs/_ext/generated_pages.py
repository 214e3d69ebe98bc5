"""Write the pages that come from elsewhere: the reference from each ``__all__``, and the course from tutorials/."""

import inspect
from pathlib import Path

import jupytext

import bayesmodels as bm
from bayesmodels.samplers.fit import METHODS

# A name of the top level is listed under the first heading that has a part of its module's path.
TOPICS = {
    "Errors and the base of all results": ("samplers.base",),
    "Posteriors and evidence": ("samplers",),
    "Comparisons on one data set": ("one_dataset",),
    "Studies": ("studies", "averaging"),
    "Populations": ("populations",),
    "Group model selection": ("selection",),
    "Model reduction and PEB": ("nested", "peb", "reduce"),
    "Files": ("files", "tables"),
    "Other": ("",),
}
METHODS_TOPIC = "The methods of fit"
INTRODUCTIONS = {METHODS_TOPIC: 'Give ``bm.fit`` the name of one. That of ``posterior_mode`` is ``"map"``.\n\n'}
SUBPACKAGES = {"Plots": bm.plots, "Dynamic causal modelling": bm.dcm, "Ready-made models": bm.models}


def public(module):
    """The functions and then the classes in ``__all__``, by their full names."""
    members = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    ordered = sorted(members.items(), key=lambda item: (inspect.isclass(item[1]), item[0]))
    return {name: member for name, member in ordered if not inspect.ismodule(member)}


def topics():
    """For each heading of the reference, its members by name."""
    found = {title: {} for title in TOPICS}
    elsewhere = {title: public(module) for title, module in SUBPACKAGES.items()}
    for name, member in public(bm).items():
        if any(member in members.values() for members in elsewhere.values()):
            continue
        title = next(title for title, parts in TOPICS.items() if any(part in member.__module__ for part in parts))
        found[title][name] = member
    errors = next(iter(found))
    found[METHODS_TOPIC] = {f"{each.__module__}.{each.__name__}": each for each in METHODS.values()}
    found |= elsewhere
    found[errors] = found.pop(errors)  # last
    return {title: members for title, members in found.items() if members}


def file_name(name, member):
    """``fit`` and ``Fit`` need files whose names differ on a disk that ignores letter case."""
    return f"{name}-class" if inspect.isclass(member) else name


def heading(title):
    return f"{title}\n{'=' * len(title)}\n\n"


def member_page(name, member):
    module, _, short = name.rpartition(".")
    if inspect.isclass(member) and issubclass(member, Exception):
        body = f".. autoexception:: {short}\n"
    elif inspect.isclass(member):
        body = f".. autoclass:: {short}()\n   :members:\n   :inherited-members:\n"
    else:
        body = f".. autofunction:: {short}\n"
    if key := next((key for key, method in METHODS.items() if method is member), None):
        body = f'Call it as ``bm.fit(model, "{key}")``, adding any of the options after the ``*``.\n\n{body}'
    if module != bm.__name__ and short in bm.__all__ and getattr(bm, short) is member:
        body += f"\nIt is also exported as ``bm.{short}``.\n"
    return f"{heading(key or short)}.. currentmodule:: {module}\n\n{body}"


def reference_pages():
    pages, index = {}, heading("Reference") + "Each name is reached from ``import bayesmodels as bm``.\n\n"
    index += ".. toctree::\n   :maxdepth: 2\n\n"
    for title, members in topics().items():
        topic = title.lower().replace(" ", "-")
        index += f"   {topic}\n"
        names = "".join(f"   ~{name}\n" for name in members)
        files = "".join(f"   {file_name(*member)}\n" for member in members.items())
        listing = f".. autosummary::\n   :signatures: none\n\n{names}\n.. toctree::\n   :hidden:\n\n{files}"
        pages[f"{topic}.rst"] = heading(title) + INTRODUCTIONS.get(title, "") + listing
        pages |= {f"{file_name(*member)}.rst": member_page(*member) for member in members.items()}
    return pages | {"index.rst": index}


def course_pages(folder):
    pages = {}
    for path in sorted(folder.glob("[0-9]*.py")):
        notebook = jupytext.read(path)
        notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        pages[f"{path.stem}.md"] = jupytext.writes(notebook, "md:myst")
    return pages


def write(folder, pages):
    """Make the folder hold just these pages. Unchanged ones keep their dates, so Sphinx does not read them again."""
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if path.is_file() and path.name not in pages:
            path.unlink()
    for name, text in pages.items():
        path = folder / name
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")


def generate(app, config):
    docs = Path(app.srcdir)
    write(docs / "reference", reference_pages())
    write(docs / "tutorials", course_pages(docs.parent / "tutorials"))


def setup(app):
    app.connect("config-inited", generate)
    return {"parallel_read_safe": True}
