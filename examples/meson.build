foreach name : ['gpt2', 'train']
  executable(name, name + '.cpp', dependencies: teletensor)
endforeach
