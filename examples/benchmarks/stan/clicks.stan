data {
  int N;
  matrix[N, 30] x;
  array[N] int y;
}
parameters {
  real a;
  vector[30] w;
}
model {
  a ~ normal(0, 2.5);
  w ~ std_normal();
  y ~ bernoulli_logit_glm(x, a, w);
}
