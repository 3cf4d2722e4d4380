"""Sphinx's settings for the pages that `collect.py` gathers. `make docs` runs both."""

import minopt

project = "minopt"
release = minopt.__version__
extensions = ["myst_parser"]

myst_heading_anchors = 6  # A link may name any heading, as it may in a clone.
myst_enable_extensions = ["deflist"]
highlight_language = "text"
smartquotes = False
toc_object_entries = False
python_maximum_signature_line_length = 90

html_theme = "sphinx_book_theme"
html_title = f"minopt {release}"
html_theme_options = {
    "navbar_persistent": [],  # The sidebar has a search field already.
    "article_header_end": [],  # The labels of these buttons would show in the search's excerpts.
}
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = False
html_show_copyright = False
html_use_index = False
