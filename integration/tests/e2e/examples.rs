//! The manifests in `examples/` do what they say.

use mesolet_integration::{Machine, NODE_IP, http, on_any_mesos, on_both_runtimes, wait_for};

on_any_mesos!(hello_and_job_print_their_output);
on_both_runtimes!(web_serves_its_page_until_ctrl_c);

fn hello_and_job_print_their_output(machine: &Machine) {
    machine.check("hello.yaml prints its greeting", || {
        let hello = machine.run(include_str!("../../../examples/hello.yaml")).success().stdout;
        assert!(hello.starts_with("Hello from pod hello at ") && !hello.contains("at ,"), "{hello}");
    });
    machine.check("job.yaml prints its lines", || {
        assert_eq!(machine.run(include_str!("../../../examples/job.yaml")).success().stdout, "offer\npod\ntask\n");
    });
    machine.assert_clean();
}

fn web_serves_its_page_until_ctrl_c(machine: &Machine) {
    const PAGE: &str = "Served by a pod on Mesos.\n";
    let run = machine.spawn_run(include_str!("../../../examples/web.yaml"), &[]);
    run.wait_for_stdout(PAGE);
    assert_eq!(wait_for("the host port to answer", || http::get(&format!("{NODE_IP}:31080"), "/")).text(), PAGE);
    run.press_ctrl_c();
    run.wait().expect_code(130);
    machine.assert_clean();
}
