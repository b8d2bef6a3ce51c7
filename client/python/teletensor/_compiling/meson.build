# The links to shared/graphs in this folder are for the tools that read the source.
foreach source : [
  '__init__.py',
  'attention.py',
  'encoding.py',
  'inductor.py',
  'running.py',
  'splitting.py',
  '../../../../shared/backends/libtorch/allowed_ops.txt',
  '../../../../shared/graphs/composites.py',
  '../../../../shared/graphs/sizes.py',
  '../../../../shared/graphs/vocabulary.py',
  '../../../../shared/graphs/wire.py',
]
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor/_compiling')
endforeach
