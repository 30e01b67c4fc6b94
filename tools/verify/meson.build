trial_code_dep = declare_dependency(
  dependencies: reference_dep,
  link_with: static_library(
    'trial',
    files('attention_judge.c', 'attention_run.c', 'catalog.c', 'guarded.c', 'head.c', 'judge.c',
          'label.c', 'layer.c', 'moe_judge.c', 'moe_layer.c', 'moe_run.c', 'run.c', 'select.c'),
    dependencies: reference_dep,
  ),
)
trial_dep = declare_dependency(dependencies: [mircuda_dep, trial_code_dep])
