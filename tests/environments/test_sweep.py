"""The published comparison of random play with other libraries."""

import runpy

from fixtures.docs import ROOT


def test_tables_match_the_stored_results():
    for table in runpy.run_path(str(ROOT / "benchmarks" / "environments.py"))["format_tables"]():
        assert table in (ROOT / "docs" / "guides" / "environments.md").read_text()
