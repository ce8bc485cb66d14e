// The CPU back end's functions, as epf_exchange_backend describes them.
#ifndef EPF_EXCHANGE_CPU_STEPS_H
#define EPF_EXCHANGE_CPU_STEPS_H

#include "exchange/step.h"

// ---- ll.c ----

epf_status epf_cpu_ll_dispatch_send(const epf_step *step, const epf_routing *routing,
                                    const epf_payload *payload, epf_stream stream);
epf_status epf_cpu_ll_dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                       int32_t statistics_count, const epf_payload *payload,
                                       epf_stream stream);
epf_status epf_cpu_ll_combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream);
epf_status epf_cpu_ll_combine_receive(const epf_step *step, const epf_sum *sum, epf_stream stream);

// ---- ht.c ----

epf_status epf_cpu_measure(const epf_step *step, const epf_routing *routing, epf_stream stream);
epf_status epf_cpu_ht_prepare(const epf_step *step, const epf_routing *routing,
                              const epf_receipt *receipt, epf_stream stream);
epf_status epf_cpu_ht_dispatch(const epf_step *step, const epf_payload *payload, epf_stream stream);
epf_status epf_cpu_ht_combine(const epf_step *step, const epf_sum *sum, epf_stream stream);

// ---- sends.c ----

epf_status epf_cpu_describe_sends(const epf_step *step, const epf_receipt *receipt,
                                  epf_stream stream);

// ---- gradients.c ----

epf_status epf_cpu_collect_row_weights(const epf_step *step, const float *row_weights,
                                       epf_stream stream);
epf_status epf_cpu_row_gradients(const epf_step *step, const epf_gradients *gradients,
                                 epf_stream stream);
epf_status epf_cpu_identity_gradients(const epf_step *step, const epf_gradients *gradients,
                                      epf_stream stream);

#endif
