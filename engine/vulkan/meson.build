vulkan_needs = [engine_format, vulkan_loader, threads, xxhash]

# All of the module but its shaders, which tests replace.
engine_vulkan = declare_dependency(
  link_whole: static_library(
    'vulkan',
    'attention.c', 'cache_file.c', 'commands.c', 'context.c', 'device.c', 'memory.c', 'passes.c',
    'pipelines.c', 'products.c', 'rows.c', 'shaders.c',
    dependencies: vulkan_needs,
  ),
  dependencies: vulkan_needs,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
)
