foreach name, vendor : gpu_vendors
  executable('puppet-' + name,
    vendor['compiler'].process('groups.cu', 'marks.cu', 'payload.cu', 'rank.cu', 'run.cu',
                               'streams.cu', 'syncs.cu', 'words.cu'),
    export_dynamic: true, # So that the libraries find its sendmsg().
    dependencies: [puppet_dep, vendor['dep'], vendor['runtime']])
endforeach
