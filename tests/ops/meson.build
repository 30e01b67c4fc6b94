# The large test fills the GPU's memory and the soak test measures it, so they run alone.
foreach name : ['property', 'formats', 'fusions', 'tokens', 'launch', 'dequantize', 'refusals', 'fp8',
                'head', 'large', 'soak', 'operations_property', 'decoders', 'quantize', 'bytes']
  file = 'test_@0@_gpu'.format(name)
  test(name, executable(file, file + '.c', dependencies: [harness_dep, trial_dep]), kwargs: gpu_test,
       is_parallel: name not in ['large', 'soak'])
endforeach

test('surroundings',
     executable('test_surroundings_gpu', 'test_surroundings_gpu.c',
                dependencies: [harness_dep, candidates_dep]),
     kwargs: gpu_test)

test('packed size',
     executable('test_packed_size', 'test_packed_size.c', dependencies: [harness_dep, trial_dep]),
     kwargs: host_test)

test('fp8 and head refusals',
     executable('test_fp8_head_refusals', 'test_fp8_head_refusals.c',
                dependencies: [cmocka, mock_dep, trial_dep]),
     kwargs: host_test)

foreach name, dependency : {'failures': faults_dep, 'devices': mock_dep, 'threads': mock_dep,
                            'surroundings': mock_dep}
  program = executable('test_' + name, 'test_@0@.c'.format(name),
                       dependencies: [harness_dep, trial_code_dep, mircuda_internal_dep, dependency],
                       link_args: name == 'failures' ? '-Wl,--wrap=allocate' : [])
  test(name, program, kwargs: host_test)
endforeach
