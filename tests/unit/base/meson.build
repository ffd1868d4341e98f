foreach name : ['gpu_signs', 'topology', 'arena', 'base64', 'buffer', 'error', 'file_set', 'machine', 'utf8']
  unit_tests += {'base' / name: [base]}
endforeach
