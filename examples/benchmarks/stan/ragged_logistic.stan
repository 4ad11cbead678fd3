data {
  int N;
  matrix[N, 6] x;
  array[N] int y;
}
parameters {
  vector[6] w;
}
model {
  w ~ std_normal();
  y ~ bernoulli_logit_glm(x, 0, w);
}
