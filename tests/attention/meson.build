foreach name : ['attention', 'attention_launch', 'attention_property']
  file = 'test_@0@_gpu'.format(name)
  test(name, executable(file, file + '.c', dependencies: [harness_dep, trial_dep]), kwargs: gpu_test)
endforeach

test('attention mock',
     executable('test_attention_mock', 'test_attention_mock.c',
                dependencies: [harness_dep, trial_dep, mock_dep]),
     kwargs: host_test)
