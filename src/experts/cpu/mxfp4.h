// The values of MXFP4 weights, as a table.
#ifndef EPF_EXPERTS_CPU_MXFP4_H
#define EPF_EXPERTS_CPU_MXFP4_H

// What each of the 16 codes stands for under one scale.
typedef struct epf_mxfp4_values {
    _Alignas(64) float of_code[16];
} epf_mxfp4_values;

// [256], indexed by the scale's byte.
const epf_mxfp4_values *epf_mxfp4_table(void);

#endif
