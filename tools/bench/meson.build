model_sources = files(
  'bench_model.c',
  'model_head.c',
  'model_layers.c',
  'model_shape.c',
  'model_step.c',
)
bench_sources = files(
  'bench.c',
  'bench_attention.c',
  'bench_head.c',
  'bench_layers.c',
  'bench_linear.c',
  'bench_moe.c',
  'bench_text.c',
  'bench_timer.c',
  'cold_attention.c',
)
subdir('overhead')
