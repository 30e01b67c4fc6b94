foreach name : ['router', 'experts', 'moe', 'moe_launch', 'moe_property']
  file = 'test_@0@_gpu'.format(name)
  test(name, executable(file, file + '.c', dependencies: [harness_dep, trial_dep]), kwargs: gpu_test)
endforeach

test('moe',
     executable('test_moe_mock', 'test_moe_mock.c', dependencies: [harness_dep, trial_dep, mock_dep]),
     kwargs: host_test)
