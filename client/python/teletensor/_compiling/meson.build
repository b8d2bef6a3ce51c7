# The links to shared/compilation in this folder are for the tools that read the source.
foreach source : [
  '__init__.py',
  'attention.py',
  'encoding.py',
  'flex.py',
  'inductor.py',
  'running.py',
  'splitting.py',
  '../../../../shared/backends/libtorch/allowed_ops.txt',
  '../../../../shared/compilation/composites.py',
  '../../../../shared/compilation/sizes.py',
  '../../../../shared/compilation/vocabulary.py',
  '../../../../shared/compilation/wire.py',
]
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor/_compiling')
endforeach
