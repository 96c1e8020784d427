"""import-linter holds the layers between packages. This holds the order within each."""

from graphlib import TopologicalSorter

import grimp


def test_no_import_goes_in_a_circle_not_even_one_for_type_checking():
    graph = grimp.build_graph("lakeflow_cdc", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, which names the modules
    assert order.index("lakeflow_cdc.demo.run") < order.index("lakeflow_cdc.api")
