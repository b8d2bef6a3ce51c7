foreach name : ['data_parallel', 'gpt2', 'moe_finetune', 'train']
  executable(name, name + '.cpp', dependencies: teletensor)
endforeach
