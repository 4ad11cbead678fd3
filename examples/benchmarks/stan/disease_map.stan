data {
  int N;
  array[3120] int<lower=1> left;
  array[3120] int<lower=1> right;
  vector[N] x;
  vector[N] expected;
  array[N] int y;
}
transformed data {
  vector[N] log_expected = log(expected);
}
parameters {
  real mu;
  real b;
  real<lower=0> smooth;
  real<lower=0> rough;
  vector[N] field;
  vector[N] own;
}
model {
  [mu, b, smooth, rough] ~ std_normal();
  field ~ normal(0, 10);
  own ~ std_normal();
  target += -0.5 * dot_self(field[left] - field[right]) - 0.5 * square(mean(field) / 0.01);
  y ~ poisson_log(log_expected + mu + b * x + smooth * field + rough * own);
}
