"""Reads a /metrics page."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """The samples of one /metrics page."""

    def __init__(self, text):
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def __call__(self, name, **labels):
        """Returns the sum of the series that have these labels. There must be one."""
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"no {name} with {labels}"
        return sum(sample.value for sample in found)

    def of_node(self, node):
        return [sample for sample in self.samples if sample.labels.get("node") == node]


def scrape(server):
    return Scrape(server.get("/metrics"))


def growth_since(server):
    """Returns a function that is called like a `Scrape`, and gives the increase since now."""
    before = scrape(server)
    return lambda name, **labels: scrape(server)(name, **labels) - before(name, **labels)
