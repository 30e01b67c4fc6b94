trial_dep = declare_dependency(
  dependencies: [mircuda_dep, reference_dep],
  link_with: static_library(
    'trial',
    files('catalog.c', 'guarded.c', 'judge.c', 'label.c', 'layer.c', 'run.c'),
    dependencies: reference_dep,
  ),
)
