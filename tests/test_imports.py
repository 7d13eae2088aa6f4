import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph("gptmesh", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
