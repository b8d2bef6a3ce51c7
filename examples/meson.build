foreach name : ['data_parallel', 'gpt2', 'train']
  executable(name, name + '.cpp', dependencies: teletensor)
endforeach
