examples = []
foreach name : ['generate', 'layer', 'moe_graph', 'own_kernel']
  examples += executable(name, name + '.c', dependencies: [mircuda_dep, math])
endforeach
