# The two changes to a preprocessed .cu file that no macro can make. See builtins.cuh.
s/\(const void \*\)([A-Za-z_])/(const void *)+(emulated_address)\1/g
s/extern thread_local (__attribute__\(\(aligned\([^;]*\)\)\) )?([^;]*[ *])([A-Za-z_0-9]+)\[\];/\2*const \3 = (\2*)emulated_dynamic_shared;/
