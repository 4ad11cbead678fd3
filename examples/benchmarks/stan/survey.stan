data {
  int N;
  array[N, 5] int<lower=1> codes;
  vector[N] male;
  array[N] int y;
}
transformed data {
  array[5, N] int code;
  for (n in 1:N) for (k in 1:5) code[k, n] = codes[n, k];
}
parameters {
  real mu;
  real b;
  real<lower=0> sd_state;
  real<lower=0> sd_age;
  real<lower=0> sd_school;
  real<lower=0> sd_income;
  real<lower=0> sd_state_age;
  vector[50] state;
  vector[6] age;
  vector[5] school;
  vector[6] income;
  vector[300] state_age;
}
model {
  mu ~ normal(0, 2);
  b ~ std_normal();
  [sd_state, sd_age, sd_school, sd_income, sd_state_age] ~ std_normal();
  state ~ std_normal();
  age ~ std_normal();
  school ~ std_normal();
  income ~ std_normal();
  state_age ~ std_normal();
  y ~ bernoulli_logit(
    b * male + (mu + sd_state * state)[code[1]] + (sd_age * age)[code[2]] + (sd_school * school)[code[3]]
    + (sd_income * income)[code[4]] + (sd_state_age * state_age)[code[5]]
  );
}
