"""Reports in TAP, for Meson, when pytest's own output is off: pytest -p no:terminal"""

import pytest


class Reporter:
    def __init__(self):
        self.count = 0

    def report(self, report):
        self.count += 1
        note = " # SKIP" if report.skipped else " -"
        print(f"{'not ' if report.failed else ''}ok {self.count}{note} {report.nodeid}")
        if report.failed:
            print(*(f"# {line}" for line in report.longreprtext.splitlines()), sep="\n")

    def pytest_collectreport(self, report):
        if not report.passed:
            self.report(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.report(report)

    def pytest_sessionfinish(self):
        print(f"1..{self.count}")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if not config.pluginmanager.has_plugin("terminalreporter"):
        config.pluginmanager.register(Reporter())
