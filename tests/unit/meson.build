# Each program tests one piece of pure logic. test_unit.py runs them all.
cmocka = dependency('cmocka', required: false)
if not cmocka.found()
  subdir_done()
endif

# The library's inner functions are hidden, so tests link its objects.
library_objects = libmuster.extract_all_objects(recursive: false)

foreach name, needs : {
  'clock_offset': {'sources': files('../../daemon/core/clock_offset.c')},
  'diagnosis': {'dependencies': cli_lib},
  'failures': {},
  'frames': {'dependencies': cli_lib},
  'gpu_clock': {},
  'gpu_routes': {'sources': files('../../gpu/routes.c')},
  'lateness': {'dependencies': cli_lib},
  'launchers': {'objects': library_objects},
  'partial_results': {'sources': files('../../daemon/cluster/partial.c')},
  'quantities': {'dependencies': quantity},
  'ranks': {},
  'slots': {},
  'stamps': {'objects': library_objects},
  'text': {},
  'wait_graph': {'dependencies': cli_lib},
}
  executable('unit-' + name, name + '.c', needs.get('sources', []),
    objects: needs.get('objects', []),
    include_directories: [client_include, gpu_include],
    dependencies: [cmocka, common, nvtx, needs.get('dependencies', [])])
endforeach
