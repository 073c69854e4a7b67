// cc normalise.c $(pkg-config --cflags --libs fusenorm) -lm
#include <fusenorm/fusenorm.h>
#include <math.h>
#include <stdio.h>

int main(void) {
  float x[2][4] = {{1, -1, 1, -1}, {6, 0, 0, 0}};
  const fusenorm_view rows = {x, FUSENORM_FLOAT32, 2, {2, 4}, {4, 1}};

  fusenorm_norm_inputs inputs;
  fusenorm_norm_outputs outputs;
  fusenorm_norm_inputs_init(&inputs, sizeof inputs);
  fusenorm_norm_outputs_init(&outputs, sizeof outputs);
  inputs.x = outputs.y.plain = rows;

  fusenorm_error error;
  if (fusenorm_norm_forward(&inputs, &outputs, NULL, &error) != FUSENORM_OK) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  printf("fusenorm %s: 6 0 0 0 starts with %g after RMSNorm\n", fusenorm_version(), x[1][0]);
  return fabsf(x[1][0] - 2) < 1e-5F ? 0 : 1;
}
