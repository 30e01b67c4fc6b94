attention_texts = configuration_data()
foreach macro, file : {'ATTENTION_SOURCE': 'attention.cu', 'ATTENTION_HEADER': 'attention_args.h'}
  attention_texts.set_quoted(macro, import('fs').read(file).replace('\n', '\\n'))
endforeach

model_sources = [
  files(
    'bench_model.c',
    'model_layers.c',
    'model_shape.c',
    'model_step.c',
  ),
  configure_file(output: 'attention_texts.h', configuration: attention_texts),
]
bench_sources = files(
  'bench.c',
  'bench_head.c',
  'bench_layers.c',
  'bench_linear.c',
  'bench_moe.c',
  'bench_text.c',
  'bench_timer.c',
)
subdir('overhead')
