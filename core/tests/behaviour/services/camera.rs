//! The camera pipeline, with its screen behind a repeater.

use super::role::Role;
use crate::harness::*;

tests! {
    ALL: every_note_meets_its_frame_while_stages_come_and_go;
}

/// Waits for a few more frames on the screen, each of which must be bright where its note says.
fn watch(screen: &mut Role) {
    let lines = screen.fresh_lines(5, |line| line.starts_with("spot"));
    let mut spots = lines.iter().filter(|line| line.starts_with("spot"));
    assert!(spots.all(|line| line.ends_with("Some(255)")), "{lines:?}");
}

fn every_note_meets_its_frame_while_stages_come_and_go(net: &Net) {
    let camera_address = net.vacant_address();
    let mut camera = Role::serve("camera", &["capture", &camera_address]);
    let detector_address = net.vacant_address();
    let mut detector = Role::serve("camera", &["detect", &detector_address, &camera_address]);
    let repeater_address = net.vacant_address();
    let mut repeater = Role::serve("camera", &["repeat", &repeater_address, &camera_address]);
    let mut screen = Role::start("camera", &["show", &repeater_address, &detector_address]);
    watch(&mut screen);

    camera.upgrade();
    detector.expect("a publisher has restarted");
    watch(&mut screen);

    camera.kill();
    camera.restart();
    detector.expect("a publisher has restarted");
    watch(&mut screen);

    repeater.upgrade();
    screen.expect("a publisher has restarted");
    watch(&mut screen);
    [camera, detector, repeater].into_iter().for_each(Role::terminate);
}
