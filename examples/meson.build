foreach name : ['chat', 'event_loop', 'similarity']
  executable(name, name + '.c', dependencies: bulkhead_client)
endforeach
